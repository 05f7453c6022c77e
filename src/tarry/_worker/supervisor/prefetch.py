"""Which queue to claim from, and how many jobs.

Beyond its free slots, a worker prefetches only as many jobs as it recently finished within
`HORIZON`. So very short jobs come in large batches, and long ones never wait in a busy worker.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from tarry._core.monotonic import MonotonicClock

HORIZON = 0.025
MOST_JOBS = 1000
_MOST_BYTES = 4 << 20


@dataclass(slots=True, eq=False)
class Claim:
    token: str
    queue: str
    size: int
    bytes: int
    at: float
    left: int = 0
    released_unstarted: bool = False


class Prefetcher:
    def __init__(self, slots: int, order: tuple[str, ...], clock: MonotonicClock) -> None:
        self._slots, self._clock = slots, clock
        self._order = order  # strict, if not empty
        self.held: Counter[str] = Counter()
        self.total = 0
        self._prefetch: dict[str, int] = {}
        self._served: dict[str, float] = {}

    def choose(self, ready: Collection[str], slots: int, prefetch: bool) -> tuple[str, int]:
        """The queue whose turn it is, and how many of its jobs to claim, which may be none."""
        if self._order:
            queue, share = min(ready, key=self._order.index), slots
        else:
            # Queues short of an equal share of the slots go first, so long jobs can't take all.
            share = -(-slots // len(ready))
            queue = min(ready, key=lambda q: (self.held[q] >= share, self._served.get(q, 0)))
        extra = min(self._prefetch.get(queue, 0), MOST_JOBS) if prefetch else 0
        free = slots - self.total
        if free + extra // 2 <= 0:
            return queue, 0
        return queue, min(min(free, share) + extra, MOST_JOBS)

    def served(self, queue: str) -> None:
        if len(self._served) > 1000:  # queues may be named after tenants, and come and go
            self._served.clear()
            self._prefetch.clear()
        self._served[queue] = self._clock.now()

    def took(self, claim: Claim, count: int) -> None:
        claim.left += count
        self.held[claim.queue] += count
        self.total += count

    def released(self, claim: Claim, count: int) -> None:
        self.took(claim, -count)
        if not self.held[claim.queue]:
            del self.held[claim.queue]
        if claim.released_unstarted:
            self._prefetch[claim.queue] = 0
        elif not claim.left:
            could = claim.size * HORIZON / max(self._clock.now() - claim.at, 1e-6)
            fits = claim.size * _MOST_BYTES / (claim.bytes + 1)
            # A claim that fitted in the slots ran side by side, so its time is each job's own.
            slow = could < claim.size <= self._slots
            self._prefetch[claim.queue] = 0 if slow else int(min(could, 4 * claim.size, fits))

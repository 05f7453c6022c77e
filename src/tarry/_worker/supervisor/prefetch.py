"""Which queues to claim from, and how many jobs.

Beyond its free slots, a worker prefetches only as many jobs as it recently finished within
`HORIZON`. So very short jobs come in large batches, and long ones never wait in a busy worker.
The queues of one claim split that time evenly.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tarry._core.monotonic import MonotonicClock
from tarry._stores.contract import Claimed

HORIZON = 0.025
MOST_JOBS = 1000
_MOST_BYTES = 4 << 20
_MOST_QUEUES = 50  # to prefetch from at once; each costs a store about as much as several jobs
_REMEMBERED_QUEUES = 20_000  # queues may be named after tenants, and come and go


@dataclass(slots=True, eq=False)
class Claim:
    """The jobs that were claimed from one queue."""

    token: str
    queue: str
    size: int
    bytes: int
    at: float
    queues: int = 1  # how many gave jobs under this token
    left: int = 0
    held: int = 0  # the jobs of its queue that the worker held once it had these
    released_unstarted: bool = False


def claims_of(jobs: Iterable[Claimed], token: str, at: float) -> dict[str, Claim]:
    sizes: dict[str, list[int]] = defaultdict(list)
    for job in jobs:
        sizes[job.queue].append(len(job.payload))
    return {
        queue: Claim(token, queue, len(some), sum(some), at, len(sizes))
        for queue, some in sizes.items()
    }


class Prefetcher:
    def __init__(self, slots: int, order: tuple[str, ...], clock: MonotonicClock) -> None:
        self._slots, self._clock = slots, clock
        self._order = {queue: order.index(queue) for queue in order}  # strict, if not empty
        self.held: Counter[str] = Counter()
        self.total = 0
        self._prefetch: dict[str, int] = {}  # without zeros
        self._served: dict[str, int] = {}
        self._turns = itertools.count(1)

    def choose(self, ready: Collection[str], slots: int, prefetch: bool) -> dict[str, int]:
        """How many jobs to claim from the queues whose turn it is, in the order of their turns.

        Queues of short jobs are claimed apart from the others, which would hold them up.
        """
        held, served, free = self.held.get, self._served.get, slots - self.total
        extra = self._prefetch if prefetch else {}
        if self._order:
            turns, share = [min(ready, key=self._order.__getitem__)], slots
        else:
            # Queues short of an equal share of the slots go first, so long jobs can't take all.
            share = -(-slots // len(ready))
            turns = sorted(ready, key=lambda q: (held(q, 0) >= share, served(q, 0)))
        first = extra.get(turns[0], 0)
        if free + first // 2 <= 0:
            return {}
        if first:
            short = [q for q in turns if q in extra][: min(min(free, share) + first, _MOST_QUEUES)]
            free = min(free, share * len(short))
            alone = {queue: min(free + extra[queue], MOST_JOBS) for queue in short}
            return {queue: max(n // len(short), 1) for queue, n in alone.items() if n > 0}
        counts: dict[str, int] = {}
        free = min(free, MOST_JOBS)
        for queue in turns:
            if not free or (counts and held(queue, 0) >= share):
                break
            if queue not in extra:
                counts[queue] = min(free, share)
                free -= counts[queue]
        return counts

    def served(self, queues: Iterable[str]) -> None:
        for queue in queues:
            self._served.pop(queue, None)  # so that the dict is in the order of serving
            self._served[queue] = next(self._turns)
        while len(self._served) > _REMEMBERED_QUEUES:
            del self._served[oldest := next(iter(self._served))]
            self._prefetch.pop(oldest, None)

    def took(self, claim: Claim, count: int) -> None:
        self._count(claim, count)
        claim.held = self.held[claim.queue]

    def _count(self, claim: Claim, count: int) -> None:
        claim.left += count
        self.held[claim.queue] += count
        self.total += count

    def released(self, claim: Claim, count: int) -> None:
        self._count(claim, -count)
        if not self.held[claim.queue]:
            del self.held[claim.queue]
        if claim.released_unstarted or not claim.left:
            if extra := 0 if claim.released_unstarted else self._earned(claim):
                self._prefetch[claim.queue] = extra
            else:
                self._prefetch.pop(claim.queue, None)

    def _earned(self, claim: Claim) -> int:
        """How many jobs to prefetch for the queue of a claim that has ended, if it is alone."""
        # It shared the time with the other queues of its claim, or with earlier jobs of its own.
        size = max(claim.size * claim.queues, claim.held)
        could = size * HORIZON / max(self._clock.now() - claim.at, 1e-6)
        fits = claim.size * _MOST_BYTES / (claim.bytes + 1)
        # A claim that fitted in the slots ran side by side, so its time is each job's own.
        return 0 if could < size <= self._slots else int(min(could, 4 * size, fits, MOST_JOBS))

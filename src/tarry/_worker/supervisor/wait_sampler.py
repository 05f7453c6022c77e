"""Choosing the claimed jobs whose wait is measured. Each stands for some others of its kind."""

from collections import Counter
from collections.abc import Sequence

from tarry._core.monotonic import MonotonicClock
from tarry._stores.contract import Claimed

_EVERY = 0.25  # for one task in one queue
_JOBS_OF_A_KIND = 8
_JOBS_AT_ONCE = 32
_READS_PER_SECOND = 10
_FORGET_AFTER = 5  # seconds; a job says nothing about the waits of those long before it


class WaitSampler:
    def __init__(self, clock: MonotonicClock) -> None:
        self._clock = clock
        self._unsampled: Counter[tuple[str, str]] = Counter()
        self._sampled_at: dict[tuple[str, str], float] = {}
        self._second = self._reads = 0
        self._claimed_at = 0.0

    def choose(self, jobs: Sequence[Claimed]) -> dict[str, int]:
        """Return the ids to read, each with the number of jobs that it stands for."""
        now = self._clock.now()
        if now - self._claimed_at > _FORGET_AFTER:
            self._unsampled, self._sampled_at = Counter(), {}
        if int(now) != self._second:
            self._second, self._reads = int(now), 0
        self._claimed_at, kinds = now, Counter([(job.queue, job.task) for job in jobs])
        self._unsampled.update(kinds)
        due = [kind for kind in kinds if now - self._sampled_at.get(kind, -_EVERY) >= _EVERY]
        if not due or self._reads >= _READS_PER_SECOND:
            return {}
        self._reads += 1
        due = sorted(due, key=lambda kind: self._sampled_at.get(kind, 0))[:_JOBS_AT_ONCE]
        ids: dict[tuple[str, str], list[str]] = {kind: [] for kind in due}
        for job in jobs:
            ids.get((job.queue, job.task), []).append(job.id)
        weights: dict[str, int] = {}
        for kind, own in ids.items():
            count = min(len(own), _JOBS_OF_A_KIND, _JOBS_AT_ONCE // len(due))
            weight, self._sampled_at[kind] = round(self._unsampled.pop(kind) / count), now
            weights |= {own[(2 * n + 1) * len(own) // (2 * count)]: weight for n in range(count)}
        return weights

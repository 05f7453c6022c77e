"""Counting a worker's runs, for its metrics and for the cluster's history."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from tarry._errors import StoreUnavailable
from tarry._jobs.model import statistics
from tarry._jobs.model.statistics import ALL, TIERS, Subject, Summary
from tarry._jobs.runtime.outcome import OutcomeKind
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.lines import TURNS_END
from tarry._stores.contract import Claimed, JobRow, State
from tarry._worker.supervisor.wait_sampler import WaitSampler

_FAILURES = (OutcomeKind.FAILED, OutcomeKind.TIMED_OUT, OutcomeKind.CRASHED)
_SHORTEST_PAUSE = 2.0
_LONGEST_PAUSE = 0.8 * TIERS[0].step  # or the charts would show gaps


class Meter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.core.store
        self._lock = threading.Lock()
        self._runs: Counter[tuple[str, str, OutcomeKind]] = Counter()
        self._seconds: dict[tuple[str, str], float] = {}
        self._unreported: dict[tuple[str, str | None], Summary] = defaultdict(Summary)
        self._sampler = WaitSampler(engine.clock)
        self._reported_bucket = 0.0

    def ran(self, queue: str, task: str, kind: OutcomeKind, count: int, seconds: float) -> None:
        succeeded = kind in (OutcomeKind.SUCCEEDED, OutcomeKind.COMPLETED)
        with self._lock:
            self._runs[queue, task, kind] += count
            self._seconds[queue, task] = self._seconds.get((queue, task), 0) + count * seconds
            if count and (succeeded or kind in _FAILURES):
                own = self._unreported[queue, task]
                own.succeeded += count * succeeded
                own.failed += count * (not succeeded)
                own.durations.note(seconds, count)

    def polled(self, waits: Mapping[str, float]) -> None:
        """Note how long the first job of each queue has waited."""
        with self._lock:
            for queue, seconds in waits.items():
                own = self._unreported[queue, None]
                own.queue_wait = max(own.queue_wait, seconds)

    def admitted(self, jobs: Sequence[Claimed]) -> None:
        """Note the waits of jobs that are about to start. A claim lacks them, so a few are read."""
        if weights := self._sampler.choose(jobs):
            with contextlib.suppress(StoreUnavailable):  # the jobs can run without it
                for row in self._store.get(weights, payloads=False).values():
                    self.started(row, weights[row.id])

    def started(self, row: JobRow, weight: int = 1) -> None:
        is_turn = row.queued_at < TURNS_END  # of a fair job, whose wait began at its enqueue
        if row.state is State.RUNNING and row.started_at and not (is_turn and row.attempt > 1):
            wait = row.started_at - (row.enqueued_at if is_turn else row.queued_at)
            with self._lock:
                self._unreported[row.queue, row.task].waits.note(max(wait, 0), weight)

    def totals(
        self,
    ) -> tuple[dict[tuple[str, str, OutcomeKind], int], dict[tuple[str, str], float]]:
        """Runs by queue, task and outcome; and their seconds from claim to outcome."""
        with self._lock:
            return dict(self._runs), dict(self._seconds)

    def report(self) -> float:
        """Add to the history. An idle worker does so once in each bucket, to show that it lives."""
        began, step = self._engine.clock.now(), TIERS[0].step
        if not self._unreported and self._engine.estimated_time() // step == self._reported_bucket:
            return _SHORTEST_PAUSE
        now = self._store.now()
        with self._lock:
            unreported, self._unreported = self._unreported, defaultdict(Summary)
        try:
            statistics.report(self._store, _by_subject(unreported), now)
        except StoreUnavailable:
            with self._lock:
                for key, own in unreported.items():
                    self._unreported[key].add(own)
            raise
        self._reported_bucket = now // step
        # All workers write the same records. If that is slow, each does it less often.
        return min(max(100 * (self._engine.clock.now() - began), _SHORTEST_PAUSE), _LONGEST_PAUSE)


def _by_subject(done: Mapping[tuple[str, str | None], Summary]) -> dict[Subject, Summary]:
    sums: dict[Subject, Summary] = defaultdict(Summary)
    for (queue, task), own in done.items():
        sums[ALL].add(own)
        sums["queue", queue].add(own)
        if task is not None:
            sums["task", task].add(own)
    return sums

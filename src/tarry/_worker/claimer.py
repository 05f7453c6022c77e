"""Claiming jobs when there is room. Hints say where to look, and polling is the safety net."""

import itertools
from collections.abc import Callable, Sequence
from time import monotonic

from tarry._jobs.admission import Admitted, admit, waits_for_process
from tarry._jobs.change import COMMIT_DUE, INTERRUPT, LOOK
from tarry._jobs.engine import Engine
from tarry._jobs.outcomes import Kind, Outcome
from tarry._jobs.queues import PAUSED
from tarry._stores.contract import Claimed
from tarry._worker.heartbeat import Heartbeat
from tarry._worker.meter import Meter
from tarry._worker.pacing import Claim
from tarry._worker.pool import Pool
from tarry._worker.recorder import Recorder
from tarry._worker.settings import Settings

_EAGER_POLL = 0.005


class Claimer:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        heart: Heartbeat,
        pool: Pool,
        recorder: Recorder,
        meter: Meter,
    ) -> None:
        self._engine, self._settings = engine, settings
        self._heart, self._pool, self._recorder, self._meter = heart, pool, recorder, meter
        self._tokens = (f"{heart.id}/{number}" for number in itertools.count(1))
        self._ready: set[str] = set()  # queues that may have a job
        self._poll_at = self._polled_at = self._eager_since = 0.0
        self.wake: Callable[[], None] = lambda: None
        self.claiming: str | None = None  # the token of the claim that is under way

    def hear(self, hint: str) -> None:
        if hint == COMMIT_DUE:
            self._eager_since = monotonic()
        if hint in (LOOK, COMMIT_DUE):
            self._poll_at = min(self._poll_at, self._polled_at + _EAGER_POLL)
        elif hint != INTERRUPT and self._serves(hint):
            self._ready.add(hint)
        self.wake()

    def _serves(self, queue: str) -> bool:
        return not self._settings.queues or queue in self._settings.queues

    def step(self) -> float:
        if monotonic() >= self._poll_at:
            self._poll()
        if item := self._pool.startable():
            self._pool.place_startable(item, self._admit([item.job], item.claim.token))
            return 0
        if self._ready and self._heart.is_fresh() and not self._recorder.is_behind():
            queue, count = self._pool.choose(set(self._ready))
            if count:
                self.claiming = next(self._tokens)
                try:
                    self._claim(queue, count, self.claiming)
                finally:
                    self.claiming = None
                return 0
        return self._poll_at - monotonic()

    def _poll(self) -> None:
        store = self._engine.core.store
        # Set first, so that a hint during the poll still brings the next one forward.
        self._polled_at = start = monotonic()
        slowest = 1.0 if store.pushes else 0.25
        self._poll_at = start + min(max((start - self._eager_since) / 4, _EAGER_POLL), slowest)
        outlook = store.poll()
        for queue in filter(self._serves, outlook.ready):
            self._ready.add(queue)
            self._meter.waited(queue, outlook.now - outlook.ready[queue])
        if outlook.next_due is not None:
            wait = max(outlook.next_due - outlook.now, 0.001)
            self._poll_at = min(self._poll_at, monotonic() + wait)

    def _claim(self, queue: str, count: int, token: str) -> None:
        store = self._engine.core.store
        self._ready.discard(queue)  # first, so that a hint during the claim is not lost
        try:
            jobs = store.claim(queue, count, token, PAUSED + queue)
        except Exception:  # if it did claim jobs, the sweep of running jobs releases them
            self._ready.add(queue)
            raise
        if len(jobs) == count:
            self._ready.add(queue)
        if not jobs:
            return
        if self._settings.strict:  # a hint can be late, so ask the more urgent queues each time
            self._ready.update(self._settings.queues[: self._settings.queues.index(queue)])
        if not store.pushes:  # where jobs have just come, more tend to follow
            self._eager_since = monotonic()
            self._poll_at = min(self._poll_at, self._polled_at + 4 * _EAGER_POLL)
        claim = Claim(token, queue, len(jobs), sum([len(job.payload) for job in jobs]), monotonic())
        later = waits_for_process(self._engine, jobs) if self._pool.isolates else {}
        try:
            admitted = self._admit([j for j in jobs if j.id not in later] if later else jobs, token)
        except Exception:
            self._recorder.add((), _released(jobs, token), ())
            raise
        self._pool.place(claim, admitted, list(later.values()))

    def _admit(self, jobs: Sequence[Claimed], token: str) -> Admitted:
        admitted = admit(self._engine, jobs, token, may_try=not self._pool.is_trying())
        if admitted.locked:
            self._recorder.add_locked(_released(admitted.locked, token))
        return admitted


def _released(jobs: Sequence[Claimed], token: str) -> list[Outcome]:
    return [Outcome(job.id, token, Kind.RELEASED) for job in jobs]

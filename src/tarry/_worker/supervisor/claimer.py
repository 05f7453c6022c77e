"""Claiming jobs when there is room. Notifications say where to look, and polling finds the rest."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from tarry._jobs.runtime.admission import Admitted, admit, waits_for_process
from tarry._jobs.runtime.handoff import Handoff
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.queues import PAUSED
from tarry._jobs.state.transaction import COMMIT_EXPECTED, INTERRUPT, POLL_NOW
from tarry._stores.contract import Claimed
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor.completer import Completer
from tarry._worker.supervisor.heartbeat import Heartbeat
from tarry._worker.supervisor.meter import Meter
from tarry._worker.supervisor.pool import ChildPool
from tarry._worker.supervisor.prefetch import Claim

_EAGER_POLL = 0.005


class Claimer:
    def __init__(
        self,
        engine: Engine,
        settings: WorkerSettings,
        heartbeat: Heartbeat,
        pool: ChildPool,
        completer: Completer,
        meter: Meter,
    ) -> None:
        self._engine, self._settings = engine, settings
        self._heartbeat, self._pool, self._completer, self._meter = (
            heartbeat,
            pool,
            completer,
            meter,
        )
        self._tokens = (f"{heartbeat.id}/{number}" for number in itertools.count(1))
        self._ready: set[str] = set()  # queues that may have a job
        self._poll_at = self._polled_at = self._eager_since = 0.0
        self.wake: Callable[[], None] = lambda: None
        self.claiming: str | None = None  # the token of the claim that is under way
        # Held by a claim or a handoff, so that they do not both fill the same free slots.
        self._filling = threading.Lock()
        completer.handoff = self._handoff

    def on_notification(self, notification: str) -> None:
        if notification == COMMIT_EXPECTED:
            self._eager_since = self._engine.clock.now()
        if notification in (POLL_NOW, COMMIT_EXPECTED):
            self._poll_at = min(self._poll_at, self._polled_at + _EAGER_POLL)
        elif notification != INTERRUPT and self._serves(notification):
            self._ready.add(notification)
        self.wake()

    def _serves(self, queue: str) -> bool:
        return not self._settings.queues or queue in self._settings.queues

    def step(self) -> float:
        if self._engine.clock.now() >= self._poll_at:
            self._poll()
        if item := self._pool.startable():
            self._pool.place_startable(item, self._admit([item.job], item.claim.token))
            return 0
        if self._ready and self._heartbeat.is_fresh() and not self._completer.is_behind():
            with self._new_token() as token:
                queue, count = self._pool.choose(set(self._ready)) if token else ("", 0)
                if token and count:
                    self._claim(queue, count, token)
                    return 0
        return self._poll_at - self._engine.clock.now()

    @contextmanager
    def _new_token(self) -> Iterator[str | None]:
        """Give None if another thread is claiming."""
        if not self._filling.acquire(blocking=False):
            yield None
            return
        self.claiming = next(self._tokens)
        try:
            yield self.claiming
        finally:
            self.claiming = None
            self._filling.release()

    @contextmanager
    def _handoff(self, queues: Collection[str]) -> Iterator[Handoff | None]:
        """For the completer's thread. It makes no offer while other jobs may be ready."""
        if not queues:
            yield None
            return
        offer = None
        try:
            with self._new_token() as token:
                # After the token is set, because a worker that stops waits for that.
                stopping = self._heartbeat.record.stopping
                if token and not (self._ready or stopping) and self._heartbeat.is_fresh():
                    queue, room = self._pool.choose(queues)
                    offer = Handoff(queue, room, token) if room else None
                yield offer
                if offer and offer.taken:
                    size = sum([len(job.row.payload) for job in offer.taken])
                    now = self._engine.clock.now()
                    claim = Claim(offer.token, offer.queue, len(offer.taken), size, now)
                    self._pool.place(claim, offer.admitted(self._engine))
        finally:
            if not (offer and offer.taken):
                self._ready.update(queues)  # sooner than the notification
            self.wake()

    def _poll(self) -> None:
        store = self._engine.core.store
        # Set first, so that a notification during the poll still brings the next one forward.
        self._polled_at = start = self._engine.clock.now()
        slowest = 1.0 if store.pushes else 0.25
        self._poll_at = start + min(max((start - self._eager_since) / 4, _EAGER_POLL), slowest)
        polled = store.poll()
        for queue in filter(self._serves, polled.ready):
            self._ready.add(queue)
            self._meter.waited(queue, polled.now - polled.ready[queue])
        if polled.next_due is not None:
            wait = max(polled.next_due - polled.now, 0.001)
            self._poll_at = min(self._poll_at, self._engine.clock.now() + wait)

    def _claim(self, queue: str, count: int, token: str) -> None:
        store = self._engine.core.store
        self._ready.discard(queue)  # first, so that a notification during the claim is not lost
        try:
            jobs = store.claim(queue, count, token, PAUSED + queue)
        except Exception:  # if it did claim jobs, the sweep of running jobs releases them
            self._ready.add(queue)
            raise
        if len(jobs) == count:
            self._ready.add(queue)
        if not jobs:
            return
        for job in jobs:
            job.queue = queue
        if (
            self._settings.strict
        ):  # a notification can be late, so ask the more urgent queues each time
            self._ready.update(self._settings.queues[: self._settings.queues.index(queue)])
        if not store.pushes:  # where jobs have just come, more tend to follow
            self._eager_since = self._engine.clock.now()
            self._poll_at = min(self._poll_at, self._polled_at + 4 * _EAGER_POLL)
        claim = Claim(
            token,
            queue,
            len(jobs),
            sum([len(job.payload) for job in jobs]),
            self._engine.clock.now(),
        )
        later = waits_for_process(self._engine, jobs) if self._pool.isolates else {}
        try:
            admitted = self._admit([j for j in jobs if j.id not in later] if later else jobs, token)
        except Exception:
            self._completer.add((), _released(jobs, token), ())
            raise
        self._pool.place(claim, admitted, list(later.values()))

    def _admit(self, jobs: Sequence[Claimed], token: str) -> Admitted:
        admitted = admit(self._engine, jobs, token, may_quarantine=not self._pool.has_quarantined())
        if admitted.locked:
            self._completer.add_locked(_released(admitted.locked, token))
        return admitted


def _released(jobs: Sequence[Claimed], token: str) -> list[Outcome]:
    return [Outcome(job.id, token, OutcomeKind.RELEASED) for job in jobs]

"""Claiming jobs when there is room. Notifications say where to look, and polling finds the rest."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tarry._jobs.runtime.admission import Admitted, admit, waits_for_process
from tarry._jobs.runtime.handoff import Handoff
from tarry._jobs.runtime.keyless_turns import KeylessTurns
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._jobs.state import lines
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.queues import PAUSED
from tarry._jobs.state.transaction import COMMIT_EXPECTED, INTERRUPT, POLL_NOW
from tarry._stores.contract import FORMAT, Claimed
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor.completer import Completer
from tarry._worker.supervisor.heartbeat import Heartbeat
from tarry._worker.supervisor.meter import Meter
from tarry._worker.supervisor.pool import ChildPool
from tarry._worker.supervisor.prefetch import claims_of

_EAGER_POLL = 0.005
_POLL_GAP_PER_QUEUE = 0.0005  # a poll reads the first job of each queue that has one
_MOST_FOR_HANDOFF = 250  # successes; after more, one claim costs less than reading each next job
_WAIT_FOR_CLAIM = 0.2  # the longest that outcomes wait for a claim to end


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
        self._unconfirmed: set[str] = set()  # in `_ready` only because they are more urgent
        self._keyless = KeylessTurns(engine.clock.now)
        self._poll_at = self._polled_at = self._eager_since = self._poll_gap = 0.0
        self.wake: Callable[[], None] = lambda: None
        self.claiming: str | None = None  # the token of the claim that is under way
        # Held by a claim or a handoff, so that they do not both fill the same free slots.
        self._filling = threading.Lock()
        self._has_backlog = False  # the last claim may have left ready jobs behind
        self._handoff_waits = False
        completer.handoff = self._handoff

    def on_notification(self, notification: str) -> None:
        if notification == COMMIT_EXPECTED:
            self._eager_since = self._engine.clock.now()
        if notification in (POLL_NOW, COMMIT_EXPECTED):
            self._poll_at = min(self._poll_at, self._polled_at + _EAGER_POLL)
        elif notification != INTERRUPT and self._serves(notification):
            self._ready.add(notification)
            self._keyless.on_new_job(notification)
        self.wake()

    def _serves(self, queue: str) -> bool:
        return not self._settings.queues or queue in self._settings.queues

    def step(self) -> float:
        if self._engine.clock.now() >= self._poll_at:
            self._poll()
        if item := self._pool.startable():
            self._pool.place_startable(item, self._admit([item.job], item.claim.token))
            return 0
        yields = self._handoff_waits or self._completer.is_behind()
        if self._ready and self._heartbeat.is_fresh() and not yields:
            with self._new_token() as token:
                if token and (counts := self._pool.choose(set(self._ready))):
                    if len(self._unconfirmed) > 1:  # one request, instead of a claim for each
                        self._poll()
                    else:
                        self._claim(counts, token)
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
    def _handoff(self, queues: Collection[str], successes: int) -> Iterator[Handoff | None]:
        """For the completer's thread. It makes no offer while other jobs may be ready."""
        if not queues:
            yield None
            return
        offer = None
        try:
            with ExitStack() as filling:
                is_small = successes <= _MOST_FOR_HANDOFF
                # Each write that overlaps a claim leaves jobs for one more claim, which overlaps
                # the next write. So they take turns, unless there are other jobs to claim.
                takes_turns = is_small and not self._has_backlog and self._ready.issubset(queues)
                if takes_turns:
                    self._wait_for_claim()
                token = filling.enter_context(self._new_token()) if is_small else None
                # After the token is set, because a worker that stops waits for that.
                stopping = self._heartbeat.record.stopping
                may_claim = not (self._ready or stopping) and self._heartbeat.is_fresh()
                if token and may_claim and (counts := self._pool.choose(queues)):
                    offer = Handoff(*next(iter(counts.items())), token)
                elif token and not takes_turns:  # so that claims go on during the write
                    filling.close()
                    self.wake()
                yield offer
                if offer and offer.taken:
                    for taken in offer.taken:
                        self._meter.started(taken.row)
                    admitted = offer.admitted(self._engine)
                    jobs, now = admitted.shared + admitted.isolated, self._engine.clock.now()
                    self._pool.place(claims_of(jobs, offer.token, now), admitted)
        finally:
            if not (offer and offer.taken):
                self._ready.update(queues)  # sooner than the notification
            self.wake()

    def _wait_for_claim(self) -> None:
        clock = self._engine.clock  # a timed `acquire` would not follow a simulated clock
        deadline, self._handoff_waits = clock.now() + _WAIT_FOR_CLAIM, True
        while self._filling.locked() and clock.now() < deadline:
            clock.sleep(0.0005)
        self._handoff_waits = False

    def _poll(self) -> None:
        store = self._engine.core.store
        # Set first, so that a notification during the poll still brings the next one forward.
        self._polled_at = start = self._engine.clock.now()
        slowest = 1.0 if store.pushes else 0.25
        eager = max((start - self._eager_since) / 4, _EAGER_POLL, self._poll_gap)
        self._poll_at = start + min(eager, slowest)
        unconfirmed, self._unconfirmed = self._unconfirmed, set()
        self._ready -= unconfirmed
        try:
            polled = lines.poll(store)
            self._engine.note_time(polled.now)
            served = list(filter(self._serves, polled.ready))
            self._ready.update(self._unpaused([q for q in served if q not in self._ready]))
        except Exception:
            self._ready |= unconfirmed
            raise
        self._meter.polled({queue: polled.now - due for queue, due in polled.ready.items()})
        self._poll_gap = min(len(polled.ready) * _POLL_GAP_PER_QUEUE, slowest)
        if polled.next_due is not None:
            wait = max(polled.next_due - polled.now, 0.001)
            self._poll_at = min(self._poll_at, self._engine.clock.now() + wait)

    def _unpaused(self, queues: list[str]) -> list[str]:
        """A claim respects pauses too, but it covers only as many queues as there is room for."""
        if len(queues) <= 1:
            return queues
        paused = self._engine.core.store.read([PAUSED + queue for queue in queues])
        return [queue for queue in queues if PAUSED + queue not in paused]

    def _claim(self, counts: dict[str, int], token: str) -> None:
        store, clock = self._engine.core.store, self._engine.clock
        requests = self._keyless.requests(store, counts)
        # First, so that a notification during the claim is not lost.
        self._ready.difference_update(counts)
        self._unconfirmed.difference_update(counts)
        try:
            jobs = store.claim_many(requests, token)
        except Exception:  # if it did claim jobs, the sweep of running jobs releases them
            self._ready.update(counts)
            raise
        claims = claims_of(jobs, token, clock.now())
        may_have_more = [q for q, claim in claims.items() if claim.size == counts[q]]
        may_have_more += [r.queue for r in requests if r.max_format < FORMAT]
        self._ready.update(may_have_more)
        self._has_backlog = bool(may_have_more)
        if not jobs:
            return
        self._keyless.claimed(jobs)
        if self._settings.strict:
            # A notification can be late, so ask the more urgent queues each time.
            order = self._settings.queues
            self._unconfirmed |= set(order[: order.index(jobs[0].queue)]) - self._ready
            self._ready |= self._unconfirmed
        if not store.pushes:  # where jobs have just come, more tend to follow
            self._eager_since = clock.now()
            gap = max(4 * _EAGER_POLL, self._poll_gap)
            self._poll_at = min(self._poll_at, self._polled_at + gap)
        later = waits_for_process(self._engine, jobs) if self._pool.isolates else {}
        try:
            admitted = self._admit([j for j in jobs if j.id not in later] if later else jobs, token)
        except Exception:
            self._completer.add((), _released(jobs, token), ())
            raise
        for claim in claims.values():
            claim.at = clock.now()  # the time of the admission says nothing about the jobs' length
        self._pool.place(claims, admitted, list(later.values()))

    def _admit(self, jobs: Sequence[Claimed], token: str) -> Admitted:
        admitted = admit(self._engine, jobs, token, may_quarantine=not self._pool.has_quarantined())
        if admitted.locked:
            self._completer.add_locked(_released(admitted.locked, token))
        self._meter.admitted(admitted.shared + admitted.isolated)
        return admitted


def _released(jobs: Sequence[Claimed], token: str) -> list[Outcome]:
    return [Outcome(job.id, token, OutcomeKind.RELEASED) for job in jobs]

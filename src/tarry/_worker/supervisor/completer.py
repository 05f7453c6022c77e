"""Storing outcomes in batches: each write takes whatever has gathered during the last one."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from tarry._errors import StoreUnavailable
from tarry._jobs.model.metadata import JobMetadata, ProgressReport
from tarry._jobs.runtime import complete
from tarry._jobs.runtime.outcome import Outcome, RunKey
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.splitting import split_around_locks
from tarry._stores.contract import Claimed, RecordLocked, Success

log = logging.getLogger("tarry")

_AT_ONCE = 1000
_BACKLOG = 3000
_MOST_BYTES = 8 << 20


class Completer:
    """Nothing is dropped until it is stored, so an outage only delays outcomes.

    A batch that meets a user's open transaction is passed to `retry_locked`, on another thread.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._successes: list[Success] = []
        self._outcomes: list[Outcome] = []
        self._locked: deque[list[Outcome]] = deque()
        self._progress: dict[RunKey, ProgressReport] = {}
        self._expected: dict[str, list[str]] = {}
        self._backlog = self._bytes = 0
        self.has_work: Callable[[], None] = lambda: None
        self.has_locked: Callable[[], None] = lambda: None
        self.has_capacity: Callable[[], None] = lambda: None

    def is_idle(self) -> bool:
        return not (self._backlog or self._locked)

    def runs(self) -> set[RunKey]:
        """The runs whose outcomes are not stored yet."""
        with self._lock:
            waiting: list[Sequence[Success | Outcome]] = [
                self._successes,
                self._outcomes,
                *self._locked,
            ]
            return {(outcome.id, outcome.token) for some in waiting for outcome in some}

    def is_behind(self) -> bool:
        return self._backlog > _BACKLOG or self._bytes > _MOST_BYTES

    def expect(self, job: Claimed) -> None:
        """Note the records that storing this job's outcome will touch, to save a round trip."""
        if job.metadata:
            metadata = JobMetadata.load(job.metadata)
            self._expected[job.id] = self._engine.records_read(metadata, Phase.FINISH)

    def add(
        self,
        successes: Sequence[Success],
        others: Sequence[Outcome],
        progress: Iterable[tuple[str, str, ProgressReport]],
    ) -> None:
        with self._lock:
            self._successes += successes
            self._outcomes += others
            self._progress.update(((job_id, token), r) for job_id, token, r in progress)
            self._backlog += len(successes) + len(others)
            self._bytes += sum([len(success.result) for success in successes])
            if not (self._backlog or self._progress):
                return
        self.has_work()

    def step(self) -> float:
        with self._lock:
            successes, others = self._successes[:_AT_ONCE], self._outcomes[:_AT_ONCE]
            progress = dict(self._progress)
        if progress:  # first, since a job that has ended takes no more
            complete.record_progress(self._engine, progress)
            with self._lock:
                self._progress = dict(self._progress.items() - progress.items())
        if successes:
            refused = complete.finish(self._engine, successes)
            with self._lock:
                del self._successes[: len(successes)]
                self._outcomes += refused
                self._backlog -= len(successes) - len(refused)
                self._bytes -= sum([len(success.result) for success in successes])
        try:
            again = self._record(others) if others else []
        except RecordLocked:
            again = []
            self.add_locked(others)
        with self._lock:
            self._outcomes[: len(others)] = []
            self._outcomes += again
            self._backlog -= len(others) - len(again)
            more = self._backlog > len(again) or self._progress
        self.has_capacity()
        return 0 if more else 0.05 if again else 1

    def add_locked(self, batch: list[Outcome]) -> None:
        with self._lock:
            self._locked.append(batch)
        self.has_locked()

    def retry_locked(self) -> float:
        """Store what it can of one batch. Its locked outcomes are then retried one by one."""
        with self._lock:
            if not self._locked:
                return 60
            batch = max(self._locked, key=len)  # a large one holds outcomes that are not locked
        applied = split_around_locks(batch, lambda some: self._record(list(some)))
        again = [*applied.locked, *(outcome for some in applied.results for outcome in some)]
        with self._lock:
            self._locked.remove(batch)
            self._locked.extend([outcome] for outcome in again)
        return 0.05 if len(again) == len(batch) else 0

    def _record(self, batch: list[Outcome]) -> list[Outcome]:
        expected = {key for outcome in batch for key in self._expected.pop(outcome.id, ())}
        try:
            return complete.record(self._engine, batch, list(expected))
        except StoreUnavailable:
            raise
        except Exception:
            if len(batch) > 1:  # one job's trouble must not hold up the others
                return [again for outcome in batch for again in self._record([outcome])]
            log.exception("Could not store the outcome of job %s", batch[0].id)
            return batch

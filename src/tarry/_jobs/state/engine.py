"""One app's tasks and features, and the way to commit changes to its jobs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tarry._core.core import Core
from tarry._core.monotonic import MonotonicClock
from tarry._jobs.model.current import current_job
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.broker_port import BrokerPort
from tarry._jobs.state.commit import commit
from tarry._jobs.state.hooks import Feature, Phase
from tarry._jobs.state.insert_batcher import InsertBatcher
from tarry._jobs.state.optimistic import OptimisticEnqueue
from tarry._jobs.state.registry import TaskRegistry
from tarry._jobs.state.splitting import Applied, split_around_locks
from tarry._jobs.state.timers import Timers
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import Finishing, JobRow, Line, RecordLocked

T = TypeVar("T")
Item = TypeVar("Item")


class Engine:
    def __init__(self, core: Core, max_finished: int) -> None:
        self.core, core.current_job = core, current_job
        self.max_finished = max_finished
        self.clock = MonotonicClock()
        self.features: list[Feature] = []
        self._overriding: dict[tuple[object, int], list[Feature]] = {}
        self.tasks = TaskRegistry(core.codec, self.features)
        self.middleware: list[Callable[..., Iterator[Any]]] = []
        self.on_start: list[Callable[[], Any]] = []
        self.on_stop: list[Callable[[], Any]] = []
        self.enqueue_listeners: list[Callable[[Any], object]] = []  # each takes a Call
        # Each takes a Run and its Outcome. Called inside the job after an attempt that raised.
        self.outcome_listeners: list[Callable[[Any, Any], None]] = []
        # Called for each stored error that the job's own process did not report, such as a crash.
        # The float is the wait before the retry, if the row says that there is one.
        self.error_listeners: list[Callable[[JobRow, Failure, float], None]] = []
        self.timers = Timers(core, lambda: self.clock.now())
        self.insert_batcher = InsertBatcher(core)
        self.optimistic = OptimisticEnqueue(core, lambda: self.clock.now())
        self._clock_offset: float | None = None  # the store's clock minus `clock`
        self.repairs = 0  # made by this process
        self.broker: BrokerPort[Any, Any] | None = None
        # Set by a framework. Returns the connection of its open transaction, which enqueues join.
        self.open_transaction: Callable[[], object] | None = None
        self.inline: Callable[[], object] | None = None  # in tests, runs jobs after each enqueue

    def note_time(self, store_time: float) -> None:
        self._clock_offset = store_time - self.clock.now()

    def estimated_time(self) -> float:
        """The store's time, from the latest `note_time`. Only for times that are shown."""
        if self._clock_offset is None:
            self.note_time(self.core.store.now())
        return self.clock.now() + (self._clock_offset or 0)

    def transact(
        self,
        decide: Callable[[JobTransaction], T],
        jobs: Iterable[str] = (),
        records: Iterable[str] = (),
        skip_locked: bool = False,
        wait: bool = True,
        finishing: Finishing | None = None,
        payloads: bool = True,
        peeks: Iterable[Line] = (),
    ) -> T:
        """Commit one transaction, as `commit` describes, and then do its follow-up work."""
        result, tx = commit(
            self.core.store, decide, jobs, records, skip_locked, wait, finishing, payloads, peeks
        )
        for row, failure in tx.unreported:
            for listener in self.error_listeners:
                listener(row, failure, max(row.run_at - tx.now, 0))
        if tx.timers:
            self.timers.follow_up(tx)
        return result

    def transact_each(
        self,
        items: Sequence[Item],
        decide: Callable[[JobTransaction, Sequence[Item]], T],
        jobs: Callable[[Item], Iterable[str]] = lambda _: (),
        records: Callable[[Item], Iterable[str]] = lambda _: (),
        payloads: bool = True,
    ) -> Applied[Item, T]:
        """Apply `decide` to the items, in one transaction if nothing is locked.

        It never waits for a user's open transaction. The items that need something locked are
        left out and returned. `jobs` and `records` name what each item reads.
        """

        def apply(part: Sequence[Item]) -> T:
            return self.transact(
                lambda tx: decide(tx, part),
                [job_id for item in part for job_id in jobs(item)],
                [key for item in part for key in records(item)],
                wait=False,
                payloads=payloads,
            )

        return split_around_locks(items, apply)

    def transact_all(
        self,
        items: Sequence[Item],
        decide: Callable[[JobTransaction, Sequence[Item]], object],
        jobs: Callable[[Item], Iterable[str]] = lambda _: (),
        records: Callable[[Item], Iterable[str]] = lambda _: (),
    ) -> None:
        """`transact_each` without payloads, for work that is repeated if it raises."""
        if self.transact_each(items, decide, jobs, records, payloads=False).locked:
            raise RecordLocked("another transaction holds a job or a record")

    def features_with(self, hook: Callable[..., object]) -> list[Feature]:
        """The features that override a method of `Feature`. For loops that run for each job."""
        key = hook, len(self.features)  # features are only ever added
        if (found := self._overriding.get(key)) is None:
            found = [f for f in self.features if getattr(type(f), hook.__name__) is not hook]
            self._overriding[key] = found
        return found

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        features = self.features_with(Feature.records_read)
        return [key for feature in features for key in feature.records_read(metadata, phase)]

    def jobs_read(self, metadata: JobMetadata) -> list[str]:
        features = self.features_with(Feature.jobs_read)
        return [job_id for feature in features for job_id in feature.jobs_read(metadata)]

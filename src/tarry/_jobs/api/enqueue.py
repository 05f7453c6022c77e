"""Turning calls into jobs: by one insert if they are plain, and otherwise by one transaction."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from tarry._core import callables
from tarry._core.ids import new_id, series
from tarry._errors import InvalidArgument
from tarry._jobs.api.call import Call
from tarry._jobs.api.job import Job
from tarry._jobs.features import fair
from tarry._jobs.features.upstream import UpstreamMetadata
from tarry._jobs.model.metadata import JobMetadata, fair_share
from tarry._jobs.state import adding, simulated_transaction
from tarry._jobs.state.broker_port import BrokerPort
from tarry._jobs.state.commit import acommit_in_user_transaction, commit_in_user_transaction
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.insert_batcher import insert
from tarry._jobs.state.lines import FAIR_FORMAT
from tarry._jobs.state.transaction import JobTransaction, LoadedJob

R = TypeVar("R")


def add_job(
    engine: Engine,
    tx: JobTransaction,
    call: Call[R],
    job_id: str,
    amend: Callable[[LoadedJob], None] | None = None,
) -> Job[R]:
    """Add a call's job to a transaction. `amend` may alter the job before the features see it."""
    row = call._job(job_id).row(tx.now)
    if call._plain and not amend:
        tx.add_row(row)
        return Job(engine, job_id)
    job = LoadedJob(row)
    if amend:
        amend(job)
    if duplicate := adding.find_duplicate(engine, tx, job, call._task, call._settings):
        return Job(engine, duplicate, duplicate=True)
    for upstream in call._settings.handles:
        upstream._ensure_stored(tx)
    adding.add(engine, tx, job, call._task)
    return Job(engine, job_id)


def _broker_for(call: Call[R]) -> BrokerPort[Call[R], Job[R]] | None:
    """Return the broker for this call, or None if the call has to go directly to the store."""
    engine, settings = call._engine, call._settings
    if not (engine.broker and call._task and call._task.policy.via == "broker"):
        return None
    timed = settings.delay or settings.at is not None
    in_test = engine.inline or engine.core.test_store
    if timed or in_test or settings.connection is not None:
        return None
    if call._min_format > 1:  # a message cannot carry the mark, and an older worker may receive it
        return None
    # What a feature reads even in a user's transaction, it cannot do without.
    if any(_reads(engine, [call], Phase.ENQUEUE_IN_USER_TRANSACTION)):
        return None
    return engine.broker if engine.broker.accepts(call) else None


def _reads(engine: Engine, calls: Iterable[Call[Any]], phase: Phase) -> tuple[list[str], list[str]]:
    """Return the jobs and the records that features will read to enqueue these calls."""
    jobs: list[str] = []
    records: list[str] = []
    for stored in {call._metadata for call in calls if not call._plain}:
        metadata = JobMetadata.load(stored)
        jobs += engine.jobs_read(metadata)
        records += engine.records_read(metadata, phase)
    return jobs, records


def _announce(call: Call[Any]) -> None:
    for hook in call._engine.enqueue_listeners:
        callables.finish(hook(call), None)


def enqueue(call: Call[R]) -> Job[R]:
    engine = call._engine
    if engine.open_transaction and engine.open_transaction() is not None:
        return Submission(engine, (call,), None).store()[0]
    if broker := _broker_for(call):
        _announce(call)
        return broker.send(call, new_id())
    if call._plain and call._settings.connection is None and not engine.inline:
        _announce(call)
        store = engine.core.store
        job = call._job(new_id(1, store.id_filter(1)))
        insert(store, (job,))
        return Job(engine, job.id)
    return Submission(engine, (call,), None).store()[0]


async def aenqueue(call: Call[R]) -> Job[R]:
    import asyncio

    engine = call._engine
    if broker := _broker_for(call):
        _announce(call)
        return await broker.asend(call, new_id())
    if call._plain and call._settings.connection is None and not engine.inline:
        _announce(call)
        job = call._job(new_id(1, engine.core.store.id_filter(1)))
        await asyncio.wrap_future(engine.insert_batcher.submit(job))
        return Job(engine, job.id)
    return (await Submission(engine, (call,), None).astore())[0]


class Submission:
    """Calls to be stored together, all or none."""

    def __init__(self, engine: Engine, calls: Iterable[Call[Any]], connection: object) -> None:
        self.engine, self.connection = engine, connection
        self.calls = list(calls)
        self.plain = True
        for call in self.calls:
            if not isinstance(call, Call):
                raise InvalidArgument(f"expected a call from a task's prepare(), got {call!r}")
            if call._engine is not engine:
                raise InvalidArgument(f"{call!r} was prepared by another app")
            if (own := call._settings.connection) is not None:
                if self.connection is not None and self.connection is not own:
                    raise InvalidArgument("calls enqueued together must share one connection")
                self.connection = own
            self.plain = self.plain and call._plain
        for call in self.calls if engine.enqueue_listeners else ():
            _announce(call)
        count = len(self.calls)
        self.ids = series(new_id(count, engine.core.store.id_filter(count)), count)

    def decide(self, tx: JobTransaction) -> list[Job[Any]]:
        pairs = zip(self.calls, self.ids, strict=True)
        return [add_job(self.engine, tx, call, job_id) for call, job_id in pairs]

    def _reads(self) -> tuple[list[str], list[str]]:
        phase = Phase.ENQUEUE if self.connection is None else Phase.ENQUEUE_IN_USER_TRANSACTION
        return _reads(self.engine, self.calls, phase)

    def store(self) -> list[Job[Any]]:
        engine = self.engine
        if self.connection is None and engine.open_transaction:
            self.connection = engine.open_transaction()
        if self.connection is not None:
            if simulated := simulated_transaction.find(engine, self.connection):
                return simulated.apply(self.connection, self.decide, *self._reads())
            return commit_in_user_transaction(
                engine.core.store, self.connection, self.decide, *self._reads()
            )
        if self.plain:
            insert(engine.core.store, list(map(Call._job, self.calls, self.ids)))
            jobs: list[Job[Any]] = [Job(engine, job_id) for job_id in self.ids]
        else:
            jobs = self._commit()
        if engine.inline:
            engine.inline()
        return jobs

    def _commit(self) -> list[Job[Any]]:
        engine, (ids, keys) = self.engine, self._reads()
        kinds = {
            (c._settings.queue, c._settings.priority, c._metadata)
            for c in self.calls
            if c._min_format == FAIR_FORMAT
        }
        turns = [
            fair.reads(q, priority, share)
            for q, priority, data in kinds
            if (share := fair_share(data))
        ]
        keys += [key for _, some in turns for key in some]
        peeks = {line for line, _ in turns}
        transact = partial(engine.transact, jobs=ids, records=keys, payloads=False, peeks=peeks)
        if len(self.calls) != 1 or ids or peeks or self.calls[0]._settings.timed:
            return transact(self.decide)
        return engine.optimistic.commit(self.decide, keys, transact)

    async def astore(self) -> list[Job[Any]]:
        engine = self.engine
        if self.connection is not None:
            return await acommit_in_user_transaction(
                engine.core.store, self.connection, self.decide, *self._reads()
            )
        return await engine.core.offload(self.store)


class Chain(Submission):
    """Each call runs after the one before it has succeeded."""

    def __init__(self, engine: Engine, calls: Sequence[Call[Any]], connection: object) -> None:
        super().__init__(engine, calls, connection)
        self.plain = False

    def decide(self, tx: JobTransaction) -> list[Job[Any]]:
        jobs: list[Job[Any]] = []
        # A duplicate's job does not wait for the links before it, so the next link must.
        earlier: list[str] = []

        def link(job: LoadedJob) -> None:
            own = job.metadata.of(UpstreamMetadata)
            own.after[:0] = [previous.id for previous in jobs[-1:]]
            own.order_only = [i for i in dict.fromkeys(earlier) if i not in own.after]

        for call, job_id in zip(self.calls, self.ids, strict=True):
            job = add_job(self.engine, tx, call, job_id, link)
            before = [*earlier, *(previous.id for previous in jobs[-1:]), *call._settings.after]
            earlier = before if job.duplicate else []
            jobs.append(job)
        return jobs

"""Turning calls into jobs: by one insert where they are plain, else by one change."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from tarry._core.ids import new_id, series
from tarry._errors import InvalidArgument
from tarry._jobs.calls import Call
from tarry._jobs.change import Change, Entry, astage, stage
from tarry._jobs.engine import Dispatcher, Engine
from tarry._jobs.features import dependencies, files, limits, unique
from tarry._jobs.job import Job
from tarry._jobs.notes import Notes
from tarry._jobs.shared_insert import insert
from tarry._stores.contract import State

R = TypeVar("R")


def enter(
    engine: Engine,
    change: Change,
    call: Call[R],
    job_id: str,
    amend: Callable[[Entry], None] | None = None,
) -> Job[R]:
    """Add a call's job to a change. `amend` may alter the job before the features see it."""
    job = Entry(call._job(job_id).row(change.now))
    if amend:
        amend(job)
    if twin := unique.absorb(change, job, call._task):
        return Job(engine, twin, duplicate=True)
    change.add(job)
    files.attach(change, job, job.notes.files, new=True)
    for upstream in call._place.handles:
        upstream._take_in(change)
    dependencies.follow(engine, change, job)
    # A caller's transaction may stay open long, and must not hold up the limit's other jobs.
    if call._task and job.notes.limits and job.row.state is State.READY and not change.staged:
        limits.join(change, job, call._task)
    return Job(engine, job_id)


def _broker_for(call: Call[Any]) -> Dispatcher | None:
    """Anything that needs the store before a worker sees the job goes straight there."""
    engine, place = call._engine, call._place
    if not (engine.broker and call._task and call._task.policy.via == "broker"):
        return None
    timed = place.delay or place.at is not None
    in_test = engine.inline or engine.core.test_store
    if timed or in_test or place.connection is not None:
        return None
    notes = Notes.load(call._notes)
    if notes.unique or notes.debounce or notes.after or notes.files:
        return None
    return engine.broker if engine.broker.accepts(call) else None


def enqueue(call: Call[R]) -> Job[R]:
    engine = call._engine
    if engine.ambient and engine.ambient() is not None:
        return Submission(engine, (call,), None).store()[0]
    if broker := _broker_for(call):
        return broker.send(call, new_id())
    if call._plain and call._place.connection is None and not engine.inline:
        job = call._job(new_id())
        insert(engine.core.store, (job,))
        return Job(engine, job.id)
    return Submission(engine, (call,), None).store()[0]


async def aenqueue(call: Call[R]) -> Job[R]:
    import asyncio

    engine = call._engine
    if broker := _broker_for(call):
        return await broker.asend(call, new_id())
    if call._plain and call._place.connection is None and not engine.inline:
        job = call._job(new_id())
        await asyncio.wrap_future(engine.shared_insert.submit(job))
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
            if (own := call._place.connection) is not None:
                if self.connection is not None and self.connection is not own:
                    raise InvalidArgument("calls enqueued together must share one connection")
                self.connection = own
            self.plain = self.plain and call._plain
        self.ids = series(new_id(len(self.calls)), len(self.calls))

    def decide(self, change: Change) -> list[Job[Any]]:
        pairs = zip(self.calls, self.ids, strict=True)
        return [enter(self.engine, change, call, job_id) for call, job_id in pairs]

    def _reads(self) -> tuple[list[str], list[str]]:
        jobs: list[str] = []
        records: list[str] = []
        for call in self.calls:
            if not call._plain:
                notes = Notes.load(call._notes)
                jobs += notes.after
                records += [key for key in (notes.unique, notes.debounce) if key]
                records += map(files.record_key, notes.files)
                records += notes.limits if self.connection is None else ()
        return jobs, records

    def store(self) -> list[Job[Any]]:
        engine = self.engine
        if self.connection is None and engine.ambient:
            self.connection = engine.ambient()
        if self.connection is not None:
            return stage(engine.core.store, self.connection, self.decide, *self._reads())
        if self.plain:
            insert(engine.core.store, list(map(Call._job, self.calls, self.ids)))
            jobs: list[Job[Any]] = [Job(engine, job_id) for job_id in self.ids]
        else:
            jobs = engine.change(self.decide, *self._reads())
        if engine.inline:
            engine.inline()
        return jobs

    async def astore(self) -> list[Job[Any]]:
        engine = self.engine
        if self.connection is not None:
            return await astage(engine.core.store, self.connection, self.decide, *self._reads())
        return await engine.core.offload(self.store)


class Chain(Submission):
    """Each call runs after the one before it has succeeded."""

    def __init__(self, engine: Engine, calls: Sequence[Call[Any]], connection: object) -> None:
        super().__init__(engine, calls, connection)
        self.plain = False

    def decide(self, change: Change) -> list[Job[Any]]:
        jobs: list[Job[Any]] = []
        # A duplicate's job does not wait for the links before it, so the next link must.
        earlier: list[str] = []

        def link(job: Entry) -> None:
            job.notes.after[:0] = [previous.id for previous in jobs[-1:]]
            job.notes.order_only = [i for i in dict.fromkeys(earlier) if i not in job.notes.after]
            job.notes.after += job.notes.order_only

        for call, job_id in zip(self.calls, self.ids, strict=True):
            job = enter(self.engine, change, call, job_id, link)
            before = [*earlier, *(previous.id for previous in jobs[-1:]), *call._place.after]
            earlier = before if job.duplicate else []
            jobs.append(job)
        return jobs

"""One attempt at a job, as the job itself sees it."""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ParamSpec, TypeVar, overload

from tarry._core import checks
from tarry._errors import InvalidArgument, InvalidState, LeaseLost
from tarry._jobs.api.batch import Batch
from tarry._jobs.features import deferred_hooks, file_refs, steps
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.features.steps import StepMetadata
from tarry._jobs.features.upstream import UpstreamMetadata
from tarry._jobs.model.control import Abort
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import JobMetadata, ProgressReport
from tarry._jobs.state import lifecycle
from tarry._jobs.state.commit import acommit_in_user_transaction, commit_in_user_transaction
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import not_found, result_of
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed, State

P = ParamSpec("P")
T = TypeVar("T")

CURRENT: ContextVar["Run"] = ContextVar("tarry.run")
_NO_METADATA = JobMetadata()


def current() -> "Run":
    """The run of the job that this code is part of."""
    try:
        return CURRENT.get()
    except LookupError:
        raise InvalidState(
            "tarry.current() was called outside a job. To run a task as a job in a test, "
            "use tarry.testing"
        ) from None


class Run:
    # Set on the instance when they change, which keeps the start of a tiny job cheap.
    _cancelled = False
    _completed = False
    _upstream: list[Any] | None = None
    _stepped: frozenset[str] = frozenset()

    def __init__(
        self,
        engine: Engine,
        job: Claimed,
        token: str,
        report: Callable[["Run", ProgressReport], None],
    ) -> None:
        self._engine, self._job, self._token, self._report = engine, job, token, report
        self._task: Definition = engine.tasks[job.task]
        self._metadata = JobMetadata.load(job.metadata) if job.metadata else _NO_METADATA

    @property
    def id(self) -> str:
        return self._job.id

    @property
    def task(self) -> str:
        return self._task.name

    @property
    def attempt(self) -> int:
        """1 for the first attempt."""
        return self._job.attempt

    @property
    def cancelled(self) -> bool:
        """True once this run should stop: the job was cancelled, or was given to another."""
        return self._cancelled

    @property
    def tick(self) -> datetime | None:
        """The time for which a schedule made this job."""
        return None if self._metadata.tick is None else checks.moment(self._metadata.tick)

    @property
    def batch(self) -> Batch | None:
        """The batch that this job is a member or a callback of."""
        own = self._metadata.of(BatchMetadata)
        batch_id = own.member_of or own.callback_of
        return Batch(self._engine, batch_id) if batch_id else None

    @property
    def upstream(self) -> list[Any]:
        """The results of the jobs in `after`, in that order."""
        if self._upstream is None:
            own = self._metadata.of(UpstreamMetadata)
            after = [i for i in own.after if i not in own.order_only]
            rows = self._engine.core.store.get(after) if after else {}
            for job_id in after:
                if job_id not in rows:
                    raise not_found(job_id)
                if (state := rows[job_id].state) is not State.SUCCEEDED:
                    raise InvalidState(f"upstream job {job_id} was replayed and is now {state}")
            self._upstream = [result_of(self._engine, rows[job_id]) for job_id in after]
        return self._upstream

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Say how far the job is. It never waits for the store, so call it as often as you like."""
        self._check_open()
        for name, number in (("done", done), ("total", total or 0)):
            if not isinstance(number, int | float) or not 0 <= number < 2**63:
                raise InvalidArgument(
                    f"progress(): {name!r} must be a number from 0, got {number!r}"
                )
        self._report(
            self, (_plain(done), total and _plain(total), checks.printable(str(message)[:1000]))
        )

    async def aprogress(self, done: float, total: float | None = None, message: str = "") -> None:
        self.progress(done, total, message)

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` and store its value, or return what an earlier attempt stored."""
        if inspect.iscoroutinefunction(function):
            raise InvalidArgument(f"step {name!r} is async: use `await run.astep(...)`")
        value: T
        if self._begin_step(name):
            value = self._load_step(name, function)
        else:
            value = function(*args, **kwargs)
            self._save_step(name, function, value)
        self._stepped |= {name}
        return value

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        offload = self._engine.core.offload
        if self._begin_step(name):
            value = await offload(self._load_step, name, function)
        else:
            value = function(*args, **kwargs)
            if inspect.isawaitable(value):
                value = await value
            await offload(self._save_step, name, function, value)
        self._stepped |= {name}
        return value

    def _begin_step(self, name: str) -> bool:
        """Whether an earlier attempt finished this step."""
        self._check_open()
        if checks.name(name, "a step's name") in self._stepped:
            raise Abort(f"step {name!r} ran twice in one attempt: give each step its own name")
        if len(self._stepped) >= steps.MAX_STEPS:
            raise Abort(f"a job may have at most {steps.MAX_STEPS} steps")
        return name in self._metadata.of(StepMetadata).finished

    def _load_step(self, name: str, function: Callable[..., Any]) -> Any:
        core, key = self._engine.core, steps.record_key(self.id, name)
        data = core.store.read([key]).get(key)
        if data is None:
            raise self._lost()
        return steps.decode(core, name, function, data)

    def _save_step(self, name: str, function: Callable[..., Any], value: object) -> None:
        core = self._engine.core
        data = steps.encode(core, name, function, value)
        self._engine.transact(lambda tx: steps.save(core, tx, self._own(tx), name, data), [self.id])

    def complete(self, *, connection: object, result: object = None) -> None:
        """Finish the job inside the caller's transaction, so its effects happen exactly once."""
        commit_in_user_transaction(
            self._engine.core.store, connection, self._completion(result), [self.id]
        )
        self._completed = True

    async def acomplete(self, *, connection: object, result: object = None) -> None:
        await acommit_in_user_transaction(
            self._engine.core.store, connection, self._completion(result), [self.id]
        )
        self._completed = True

    def _completion(self, result: object) -> Callable[[JobTransaction], None]:
        self._check_open()
        data = b"null"
        if result is not None:
            data = self._task.signature.result.encode(result, self._task.result_label)

        def decide(tx: JobTransaction) -> None:
            job = self._own(tx)
            if job.metadata.reason:
                raise LeaseLost(f"job {self.id} was cancelled, so it cannot complete")
            file_refs.attach(tx, job, file_refs.mentioned(data))
            job.row.result = self._engine.core.cipher.seal(data)
            lifecycle.set_final_state(self._engine, tx, job, State.SUCCEEDED)
            deferred_hooks.defer(tx, job)

        return decide

    def _own(self, tx: JobTransaction) -> LoadedJob:
        job = tx.job(self.id)
        if job is None or not job.held_by(self._token):
            raise self._lost()
        return job

    def _lost(self) -> LeaseLost:
        return LeaseLost(f"this run no longer owns job {self.id}")

    def _check_open(self) -> None:
        if self._completed:
            raise InvalidState(f"job {self.id} has called complete(), so it can write no more")

    def __repr__(self) -> str:
        return f"<Run of {self.task} {self.id}, attempt {self.attempt}>"


def _plain(number: float) -> float:
    """Without a subclass, such as NumPy's, which could not be stored."""
    return int(number) if isinstance(number, int) else float(number)

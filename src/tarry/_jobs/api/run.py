"""One attempt at a job, as the job itself sees it."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ParamSpec, TypeVar, overload

from tarry._core import checks
from tarry._errors import InvalidArgument, InvalidState, LeaseLost
from tarry._jobs.api.batch import Batch
from tarry._jobs.features import deferred_hooks, file_refs, step_storage, steps
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.features.steps import StepMetadata
from tarry._jobs.features.upstream import UpstreamMetadata
from tarry._jobs.model.control import Abort
from tarry._jobs.model.current import CURRENT_RUN
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata, ProgressReport
from tarry._jobs.model.requests import Link, ReadSteps, SaveStep
from tarry._jobs.state import lifecycle
from tarry._jobs.state.commit import acommit_in_user_transaction, commit_in_user_transaction
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import not_found, result_of
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed, State

log = logging.getLogger("tarry")

P = ParamSpec("P")
T = TypeVar("T")

CURRENT: ContextVar["Run"] = CURRENT_RUN
_NO_METADATA = JobMetadata()


def current() -> "Run":
    """Return the `Run` of the job that the calling code is part of.

    Raises:
        InvalidState: The code is not inside a job, for example in a direct call of a task.

    Example:
        tarry.current().progress(40, 100, "Rendering")
    """
    try:
        return CURRENT.get()
    except LookupError:
        raise InvalidState(
            "tarry.current() was called outside a job. To run a task as a job in a test, "
            "use tarry.testing"
        ) from None


class Run:
    """One attempt at a job, as the job's own code sees it. `tarry.current()` returns it."""

    # Set on the instance when they change, which keeps the start of a tiny job cheap.
    _cancelled = False
    _completed = False
    _passed_breaker = False
    _on_main_thread = False  # of a child process in which it runs alone
    _job_loop: Callable[[], Any] | None = None  # returns the loop of its worker child
    _error: BaseException | None = None  # what ended the attempt
    _upstream: list[Any] | None = None
    _link: Link | None = None  # to its worker's supervisor
    _stored_steps: dict[str, bytes] | None = None  # what earlier attempts stored, once it is read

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
        """The job's id. It is the same for every attempt."""
        return self._job.id

    @property
    def task(self) -> str:
        """The current name of the job's task."""
        return self._task.name

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        return self._job.attempt

    @property
    def is_last_attempt(self) -> bool:
        """Whether an error in this attempt fails the job, because no attempts are left."""
        return self._job.attempt >= (self._metadata.attempts or self._task.policy.attempts)

    @property
    def _timeout(self) -> float | None:
        return self._metadata.timeout or self._task.policy.timeout

    def _retry_in(self, asked: float | None = None) -> float | None:
        return self._task.policy.retry_in(self.attempt, self._metadata.attempts, asked)

    @property
    def cancelled(self) -> bool:
        """Whether this run should stop, because the job was cancelled or another worker has it."""
        return self._cancelled

    @property
    def tick(self) -> datetime | None:
        """The time for which a schedule made this job, or None if no schedule did."""
        return None if self._metadata.tick is None else checks.moment(self._metadata.tick)

    @property
    def batch(self) -> Batch | None:
        """The batch that this job is a member or a callback of, or None."""
        own = self._metadata.of(BatchMetadata)
        batch_id = own.member_of or own.callback_of
        return Batch(self._engine, batch_id) if batch_id else None

    @property
    def upstream(self) -> list[Any]:
        """The results of the jobs in `after`, in that order. The first use reads the store.

        Raises:
            InvalidState: One of them has been replayed, and has not succeeded again.
            ResultNotStored: The result of one of them could not be stored.
        """
        if self._upstream is None:
            after = self._metadata.of(UpstreamMetadata).after
            rows = self._engine.core.store.get(after) if after else {}
            for job_id in after:
                if job_id not in rows:
                    raise not_found(job_id)
                if (state := rows[job_id].state) is not State.SUCCEEDED:
                    raise InvalidState(f"upstream job {job_id} was replayed and is now {state}")
            self._upstream = [result_of(self._engine, rows[job_id]) for job_id in after]
        return self._upstream

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report how far the job is. It never waits for the store, so call it as often as you like.

        Args:
            done: How much work is done, in any unit.
            total: How much work there is in all, if that is known.
            message: A short text for the user. It is cut at 1,000 characters.

        Raises:
            InvalidArgument: `done` or `total` is not a number from 0.
        """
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
        """The async form of `progress`."""
        self.progress(done, total, message)

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` and store its value. A later attempt gets that value without the call.

        A step that is cut off before its value is stored runs again.

        Args:
            name: The step's name, which must be unique within the job.
            function: A sync function. Its return annotation says how to store the value.
            *args: Passed to `function`.
            **kwargs: Passed to `function`.

        Raises:
            Abort: The name was used twice, or the value cannot be stored.
            LeaseLost: Another worker has the job now.

        Example:
            pdf = tarry.current().step("render", render, ward)
        """
        if inspect.iscoroutinefunction(function):
            raise InvalidArgument(f"step {name!r} is async: use `await run.astep(...)`")
        value: T
        if self._begin_step(name):
            if self._stored_steps is None:
                self._stored_steps = self._store_link().ask(self._read_request())
            value = self._decode_step(name, function)
        else:
            value = function(*args, **kwargs)
            if inspect.iscoroutine(value):  # from a lambda or a wrapper that looked sync
                value.close()
                raise InvalidArgument(f"step {name!r} is async: use `await run.astep(...)`")
            self._store_link().ask(self._save_request(name, function, value))
        self._stepped.add(name)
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
        """The async form of `step`. `function` may be sync or async."""
        offload = self._engine.core.offload
        if self._begin_step(name):
            if self._stored_steps is None:
                self._stored_steps = await self._store_link().aask(self._read_request())
            value = await offload(self._decode_step, name, function)
        else:
            value = function(*args, **kwargs)
            if inspect.isawaitable(value):
                value = await value
            await self._store_link().aask(await offload(self._save_request, name, function, value))
        self._stepped.add(name)
        return value

    @property
    def _stepped(self) -> set[str]:
        stepped: set[str] = vars(self).setdefault("_step_names", set())  # safe across threads
        return stepped

    def _store_link(self) -> Link:
        return self._link or step_storage.DirectLink(self._engine, self._job)

    def _begin_step(self, name: str) -> bool:
        """Whether an earlier attempt finished this step."""
        self._check_open()
        if checks.name(name, "a step's name") in self._stepped:
            raise Abort(f"step {name!r} ran twice in one attempt: give each step its own name")
        if len(self._stepped) >= steps.MAX_STEPS:
            raise Abort(f"a job may have at most {steps.MAX_STEPS} steps")
        return name in self._metadata.of(StepMetadata).finished

    def _read_request(self) -> ReadSteps:
        return ReadSteps(self.id, self._token, self._metadata.of(StepMetadata).finished)

    def _decode_step(self, name: str, function: Callable[..., Any]) -> Any:
        if not self._stored_steps or name not in self._stored_steps:
            raise step_storage.lost(self.id)
        return steps.decode(self._engine.core, name, function, self._stored_steps[name])

    def _save_request(self, name: str, function: Callable[..., Any], value: object) -> SaveStep:
        core = self._engine.core
        data = steps.encode(core, name, function, value)
        files = file_refs.mentioned(data)
        return SaveStep(self.id, self._token, name, core.cipher.seal(data), files)

    def complete(self, *, connection: object, result: object = None) -> None:
        """Finish the job inside your own transaction, so its database effects happen exactly once.

        The job has succeeded once you commit. Without a commit, the attempt has failed.

        Args:
            connection: A connection or session with an open transaction on the store's database.
            result: The job's result. What the function returns afterwards is ignored.

        Raises:
            LeaseLost: The job was cancelled, or another worker has it. Roll back.
            ConfigError: The connection is to another database.
        """
        commit_in_user_transaction(
            self._engine.core.store, connection, self._completion(result), [self.id]
        )
        self._completed = True

    async def acomplete(self, *, connection: object, result: object = None) -> None:
        """The async form of `complete`, for an async connection."""
        await acommit_in_user_transaction(
            self._engine.core.store, connection, self._completion(result), [self.id]
        )
        self._completed = True

    def _completion(self, result: object) -> Callable[[JobTransaction], None]:
        self._check_open()
        data, problem = (b"null", None) if result is None else self._encode_result(result)

        def decide(tx: JobTransaction) -> None:
            job = self._own(tx)
            if job.metadata.reason:
                raise LeaseLost(f"job {self.id} was cancelled, so it cannot complete")
            file_refs.attach(tx, job, file_refs.mentioned(data))
            job.row.result, job.metadata.result_error = self._engine.core.cipher.seal(data), problem
            lifecycle.set_final_state(self._engine, tx, job, State.SUCCEEDED)
            deferred_hooks.defer(tx, job)

        return decide

    def _encode_result(self, value: object) -> tuple[bytes, str | None]:
        """Return the value as JSON, or else null and the reason. The work is done either way."""
        task = self._task
        if task.policy.ignore_result:
            return b"null", None
        try:
            return task.signature.result.encode(value, task.result_label), None
        except Exception as error:
            problem = f"its result was not stored: {Failure.of(error, trace=False).message}"
            log.warning("%s %s succeeded, but %s", task.name, self.id, problem)
            return b"null", problem

    def _own(self, tx: JobTransaction) -> LoadedJob:
        job = tx.job(self.id)
        if job is None or not job.held_by(self._token):
            raise step_storage.lost(self.id)
        return job

    def _check_open(self) -> None:
        if self._completed:
            raise InvalidState(f"job {self.id} has called complete(), so it can write no more")

    def __repr__(self) -> str:
        return f"<Run of {self.task} {self.id}, attempt {self.attempt}>"


def _plain(number: float) -> float:
    """Without a subclass, such as NumPy's, which could not be stored."""
    return int(number) if isinstance(number, int) else float(number)

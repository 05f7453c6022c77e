"""The methods of `Run` that make a job a workflow."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, overload

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument, InvalidState, TarryError
from tarry._jobs.api.call import Call
from tarry._jobs.api.run_state import RunState
from tarry._jobs.api.steps import waits
from tarry._jobs.api.steps.run_log import CURRENT_STEP, StepLog
from tarry._jobs.api.steps.running import RunningStep
from tarry._jobs.api.steps.step import Step, as_step, without_options
from tarry._jobs.api.steps.suspension import Operation
from tarry._jobs.features import file_refs
from tarry._jobs.model import payload
from tarry._jobs.model.control import Abort
from tarry._jobs.state.commit import acommit_in_user_transaction, commit_in_user_transaction
from tarry._stores.contract import MAX_NAME_BYTES

P = ParamSpec("P")
T = TypeVar("T")

When = Duration | datetime


class WorkflowMethods(RunState):
    _steps: StepLog | None = None  # made on first use

    def _log(self) -> StepLog:
        steps: StepLog = self._steps or vars(self).setdefault("_steps", StepLog(self))  # atomic
        return steps

    def _wait(self, method: str, operation: Callable[[StepLog], Operation[T]]) -> T:
        steps = self._log()
        steps.suspension.check_may_suspend(f"{method}()")
        result: T = steps.drive(operation(steps))
        return result

    def step(
        self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function` and store its value. A later run gets that value without the call.

        A step that is cut off before its value is stored runs again. So give `idempotency_key` to
        the system that it changes.

        Args:
            name: The step's name, which must be unique within the job, or a `Step`.
            function: A sync function. Its return annotation says how to store the value.
            *args: Passed to `function`.
            **kwargs: Passed to `function`.

        Raises:
            Abort: The name was used twice, the call is inside another step, the value cannot be
                stored, or the stored value no longer fits the annotation.
            LeaseLost: Another worker has the job now.

        Example:
            pdf = tarry.current().step("render", render, ward)
        """
        steps = self._log()
        step = RunningStep(steps, as_step(name), function)
        if inspect.iscoroutinefunction(function):
            raise _is_async(step)
        must_run = steps.drive(step.begin())
        while must_run:
            try:
                try:
                    with step:
                        value = function(*args, **kwargs)
                except BaseException as error:
                    if not steps.suspension.drive(step.raised(error)):
                        raise
                else:
                    if inspect.iscoroutine(value):  # from a lambda or a wrapper that looked sync
                        value.close()
                        raise _is_async(step)
                    step.value = steps.suspension.drive(step.returned(value))
                    break
            finally:
                step.end()
            steps.drive(step.retry())
        return step.value  # type: ignore[no-any-return]

    @overload
    async def astep(
        self,
        name: str | Step,
        function: Callable[P, Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def astep(
        self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(
        self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The async form of `step`. `function` may be sync or async. Steps may run concurrently."""
        steps = self._log()
        step = RunningStep(steps, as_step(name), function)

        async def attempt() -> bool:
            """Return whether the step needs another."""
            try:
                with step:
                    value = function(*args, **kwargs)
                    if inspect.isawaitable(value):
                        value = await value
            except BaseException as error:
                if await steps.suspension.finish(step.raised(error)):
                    return True
                raise
            step.value = await steps.suspension.finish(step.returned(value))
            return False

        must_run = await steps.adrive(step.begin())
        while must_run:
            try:
                must_run = await (
                    steps.suspension.to_its_end(attempt()) if step.has_undo else attempt()
                )
            finally:
                step.end()
            if must_run:
                await steps.adrive(step.retry())
        return step.value

    def sleep(self, name: str | Step, until: When, /) -> None:
        """Suspend the job for a time. It holds no slot meanwhile, and uses no attempt.

        To resume, the job's function runs again from the top, and finished steps are skipped.

        Args:
            name: The step's name, which must be unique within the job.
            until: Seconds, a `timedelta`, or a `datetime` with a time zone. It is stored when the
                job first gets here.

        Example:
            run.sleep("cooling off", timedelta(days=1))
        """
        self._wait("sleep", lambda s: waits.sleep(s, without_options(name, "sleep"), until))

    async def asleep(self, name: str | Step, until: When, /) -> None:
        """The async form of `sleep`. The job is suspended once none of its steps is running."""
        steps = self._log()
        await steps.adrive(waits.sleep(steps, without_options(name, "sleep"), until))

    @overload
    def receive(self, name: str | Step, /, *, type: type[T], timeout: When | None = None) -> T: ...
    @overload
    def receive(
        self, name: str | Step, /, *, type: Any = ..., timeout: When | None = None
    ) -> Any: ...
    def receive(self, name: str | Step, /, *, type: Any = Any, timeout: When | None = None) -> Any:
        """Return the value of the oldest signal of this name. Suspend the job until there is one.

        It may be called again with the same name, and then takes the next signal.

        Args:
            name: The name that `Job.signal` is given. It is also the step's name.
            type: The value's type. It may be any annotation that an argument may have.
            timeout: How long to wait, or until when. The default is for ever.

        Raises:
            SignalTimeout: No signal came in time. If you do not catch it, the job fails.
            Abort: The value does not fit `type`.

        Example:
            approved = run.receive("approval", type=bool, timeout=timedelta(days=3))
        """
        step, types = _one_signal(name, type)
        return self._wait("receive", lambda s: waits.receive(s, step, types, timeout))[1]

    @overload
    async def areceive(
        self, name: str | Step, /, *, type: type[T], timeout: When | None = None
    ) -> T: ...
    @overload
    async def areceive(
        self, name: str | Step, /, *, type: Any = ..., timeout: When | None = None
    ) -> Any: ...
    async def areceive(
        self, name: str | Step, /, *, type: Any = Any, timeout: When | None = None
    ) -> Any:
        """The async form of `receive`. The job is suspended once none of its steps is running."""
        steps = self._log()
        return (await steps.adrive(waits.receive(steps, *_one_signal(name, type), timeout)))[1]

    def receive_any(
        self,
        types: Mapping[str, Any],
        /,
        *,
        timeout: When | None = None,
        name: str | Step | None = None,
    ) -> tuple[str, Any]:
        """Like `receive`, for the oldest signal with any of several names. Return name and value.

        Args:
            types: The names of the signals, each with the type of its value.
            timeout: How long to wait, or until when. The default is for ever.
            name: The step's name. The default is the sorted names, joined by "|". Give one if a
                deploy may change `types`.

        Example:
            name, value = run.receive_any({"approved": bool, "withdrawn": str}, timeout=60)
        """
        step, types = _any_signal(name, types)
        return self._wait("receive_any", lambda s: waits.receive(s, step, types, timeout))

    async def areceive_any(
        self,
        types: Mapping[str, Any],
        /,
        *,
        timeout: When | None = None,
        name: str | Step | None = None,
    ) -> tuple[str, Any]:
        """The async form of `receive_any`."""
        steps = self._log()
        signal, value = await steps.adrive(waits.receive(steps, *_any_signal(name, types), timeout))
        return signal, value

    def call(self, name: str | Step, call: Call[T], /) -> T:
        """Run a call as a child job, and return its result. The job is suspended meanwhile.

        The child is enqueued exactly once. It is cancelled if this job fails or is cancelled.

        Args:
            name: The step's name, or a `Step`. Its `attempts` and `backoff` become the child's.
            call: A call from `Task.prepare`.

        Raises:
            JobFailed: The child has failed. If you do not catch it, this job fails too.
            JobCancelled: The child was cancelled, or has expired.

        Example:
            invoice = run.call("invoice", make_invoice.prepare(order_id))
        """
        step = as_step(name)
        result: T = self._wait("call", lambda s: waits.gather(s, step, "call", [call], True))[0]
        return result

    async def acall(self, name: str | Step, call: Call[T], /) -> T:
        """The async form of `call`."""
        steps = self._log()
        operation = waits.gather(steps, as_step(name), "call", [call], True)
        result: T = (await steps.adrive(operation))[0]
        return result

    @overload
    def gather(
        self,
        name: str | Step,
        calls: Iterable[Call[T]],
        /,
        *,
        return_exceptions: Literal[False] = False,
    ) -> list[T]: ...
    @overload
    def gather(
        self, name: str | Step, calls: Iterable[Call[T]], /, *, return_exceptions: bool
    ) -> list[T | TarryError]: ...
    def gather(
        self, name: str | Step, calls: Iterable[Call[Any]], /, *, return_exceptions: bool = False
    ) -> list[Any]:
        """Run calls as child jobs, side by side. Return their results in the order of the calls.

        Args:
            name: The step's name, which must be unique within the job.
            calls: Up to 100,000 calls from `Task.prepare`. Once the children are stored, it is
                not read again.
            return_exceptions: Wait for every child, and put the error of each that did not
                succeed in its place in the list.

        Raises:
            JobFailed: A child has failed. It is raised at once, while the others may still run.
            JobCancelled: A child was cancelled, or has expired.

        Example:
            labels = run.gather("ship", [ship.prepare(parcel) for parcel in parcels])
        """
        step, fail_fast = without_options(name, "gather"), not return_exceptions
        return self._wait("gather", lambda s: waits.gather(s, step, "gather", calls, fail_fast))

    @overload
    async def agather(
        self,
        name: str | Step,
        calls: Iterable[Call[T]],
        /,
        *,
        return_exceptions: Literal[False] = False,
    ) -> list[T]: ...
    @overload
    async def agather(
        self, name: str | Step, calls: Iterable[Call[T]], /, *, return_exceptions: bool
    ) -> list[T | TarryError]: ...
    async def agather(
        self, name: str | Step, calls: Iterable[Call[Any]], /, *, return_exceptions: bool = False
    ) -> list[Any]:
        """The async form of `gather`."""
        steps, step = self._log(), without_options(name, "gather")
        operation = waits.gather(steps, step, "gather", calls, not return_exceptions)
        results: list[Any] = await steps.adrive(operation)
        return results

    def restart(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Start this job again with these arguments, no steps and a new set of attempts.

        Use it for a loop without an end. The job keeps its id, its key and the signals that it has
        not received. Its steps are not undone. It does no I/O, so async jobs call it too.

        Raises:
            InvalidArgument: An argument is missing, unknown or wrong.

        Example:
            run.restart(cursor=next_page)
        """
        steps, core = self._log(), self._engine.core
        steps.check_outside_step("restart()")
        steps.suspension.check_not_suspended()
        steps.suspension.check_thread("restart()")
        encoded = self._task.signature.encode(args, kwargs)
        call, _ = payload.pack_call(core, self._task.name, self._job.queue, encoded)
        steps.restart = call, file_refs.mentioned(encoded)
        steps.suspension.suspend([])

    def _running_step(self, what: str) -> RunningStep:
        step: RunningStep | None = CURRENT_STEP.get()
        if step is None or step.steps is not self._steps:
            raise InvalidState(f"{what} works only inside the function that a step calls")
        return step

    @property
    def idempotency_key(self) -> str:
        """A UUID for the current step, for a service that drops repeated requests.

        It is the same whenever the step is tried again. It is new once the step has been undone
        or forgotten.

        Raises:
            InvalidState: The code is not inside a step's function.
        """
        return self._running_step("idempotency_key").idempotency_key

    def complete_step(self, *, connection: object, result: object = None) -> None:
        """Store the current step in your own transaction, so its effects happen exactly once.

        Commit before the step's function returns. What it returns is then ignored.

        Args:
            connection: A connection or session with an open transaction on the store's database.
            result: The step's value.

        Raises:
            LeaseLost: Another worker has the job now. Roll back.
            InvalidState: The code is not inside a step's function.
            ConfigError: The connection is to another database.
        """
        decide, records = self._running_step("complete_step()").completion(result)
        store = self._engine.core.store
        commit_in_user_transaction(store, connection, decide, [self._job.id], records)

    async def acomplete_step(self, *, connection: object, result: object = None) -> None:
        """The async form of `complete_step`, for an async connection."""
        decide, records = self._running_step("complete_step()").completion(result)
        store = self._engine.core.store
        await acommit_in_user_transaction(store, connection, decide, [self._job.id], records)


def _is_async(step: RunningStep) -> InvalidArgument:
    return InvalidArgument(f"step {step.name!r} is async: use `await run.astep(...)`")


def _one_signal(name: str | Step, kind: Any) -> tuple[Step, Mapping[str, Any]]:
    step = without_options(name, "receive")
    return step, dict.fromkeys((step.name, *step.aliases), kind)


def _any_signal(name: str | Step | None, types: Mapping[str, Any]) -> tuple[Step, dict[str, Any]]:
    if not isinstance(types, Mapping) or not types:
        raise InvalidArgument(f"receive_any() takes a dict of names and types, got {types!r}")
    checked = {checks.name(signal, "a signal's name"): kind for signal, kind in types.items()}
    joined = "|".join(sorted(checked))
    if name is None and len(joined.encode()) > MAX_NAME_BYTES:
        raise Abort("receive_any() has too many names to make a step's name of them: give it name=")
    return without_options(name or joined, "receive_any"), checked

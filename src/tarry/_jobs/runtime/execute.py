"""Running one job's code, and turning whatever happens into an outcome."""

import asyncio
import threading
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any

import msgspec

from tarry._codec import MissingReference
from tarry._errors import DecryptionFailed, InvalidArgument, TooLarge
from tarry._jobs.api.run import CURRENT, Run
from tarry._jobs.features import file_refs
from tarry._jobs.model import payload
from tarry._jobs.model.control import Abort, Retry, Snooze
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.failure import Failure
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._stores.contract import Claimed, Success

_DECODE_ERRORS = (InvalidArgument, TooLarge, DecryptionFailed, MissingReference)
_DECODE_ERROR_MARK = "_tarry_hopeless"


def execute(run: Run) -> Success | Outcome:
    """Run a sync job. Call it in a fresh `Context`, so that nothing leaks between jobs."""
    CURRENT.set(run)
    task, carried, value = run._task, run._engine.core.carried, None
    try:
        if task.wrapped or run._engine.middleware or carried.scope:
            with ExitStack() as stack:
                if carried.scope:
                    stack.enter_context(carried.scope())
                encoded = _enter_context(run)
                _enter_middleware(run, stack)
                args, kwargs = _decode(task, encoded)
                if task.policy.breaker:
                    stack.enter_context(task.policy.breaker)
                value = task.call(*args, **kwargs)
        else:
            args, kwargs = _decode(task, _enter_context(run))
            value = task.call(*args, **kwargs)
    except BaseException as error:
        return _raised(run, error)
    return _returned(run, value)


async def aexecute(run: Run) -> Success | Outcome:
    """Run an async job, as a task with a fresh `Context`."""
    CURRENT.set(run)
    task, carried, value, timer = run._task, run._engine.core.carried, None, None
    try:
        if task.wrapped or run._engine.middleware or carried.scope:
            async with AsyncExitStack() as stack:
                if carried.scope:
                    await stack.enter_async_context(carried.scope())
                encoded = await _aenter_context(run)
                _enter_middleware(run, stack)
                args, kwargs = await _adecode(task, encoded)
                if task.policy.breaker:
                    await stack.enter_async_context(task.policy.breaker)
                timer = await stack.enter_async_context(asyncio.timeout(task.policy.timeout))
                value = await task.call(*args, **kwargs)
        else:
            args, kwargs = await _adecode(task, await _aenter_context(run))
            value = await task.call(*args, **kwargs)
    except BaseException as error:
        if timer and timer.expired():
            return timed_out(
                task, run._job, run._token, task.policy.timeout or 0, Failure.of(error).traceback
            )
        return _raised(run, error)
    return _returned(run, value)


def timed_out(
    task: Definition, job: Claimed, token: str, timeout: float, traceback: str = ""
) -> Outcome:
    failure = Failure("TimeoutError", f"stopped after {timeout:g} s", traceback)
    return Outcome(job.id, token, OutcomeKind.TIMED_OUT, failure, task.policy.retry_in(job.attempt))


def unexpected(run: Run, error: BaseException) -> Outcome:
    """The outcome when `execute` itself raised. Without one, the job would stay running."""
    failure = Failure(type(error).__name__, "raised while tarry read the outcome of the job")
    return Outcome(
        run.id, run._token, OutcomeKind.FAILED, failure, run._task.policy.retry_in(run.attempt)
    )


def _mark_decode_error(error: Exception) -> None:
    """The stored call can't be decoded, which no retry changes. Middleware still sees why."""
    setattr(error, _DECODE_ERROR_MARK, True)


def is_decode_error(error: BaseException) -> bool:
    return _DECODE_ERROR_MARK in vars(error)  # hasattr would call the exception's own __getattr__


def _enter_context(run: Run) -> msgspec.Raw:
    core = run._engine.core
    try:
        call = payload.unpack(core, run._job.payload)
        if call.context:
            core.carried.restore(call.context)
    except _DECODE_ERRORS as error:
        _mark_decode_error(error)
        raise
    return call.args


async def _aenter_context(run: Run) -> msgspec.Raw:
    core = run._engine.core
    try:
        call = payload.unpack(core, run._job.payload)
        if call.context:
            await core.carried.arestore(call.context)
    except _DECODE_ERRORS as error:
        _mark_decode_error(error)
        raise
    return call.args


def _decode(task: Definition, encoded: msgspec.Raw) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        return task.signature.decode(encoded)
    except _DECODE_ERRORS as error:
        _mark_decode_error(error)
        raise


async def _adecode(
    task: Definition, encoded: msgspec.Raw
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        return await task.signature.adecode(encoded)
    except _DECODE_ERRORS as error:
        _mark_decode_error(error)
        raise


def _enter_middleware(run: Run, stack: ExitStack | AsyncExitStack) -> None:
    for middleware in (*run._engine.middleware, *run._task.policy.middleware):
        try:
            stack.enter_context(contextmanager(middleware)(run))
        except RuntimeError as error:
            if not isinstance(error.__context__, StopIteration):
                raise
            name = getattr(middleware, "__name__", middleware)
            raise Abort(f"middleware {name} did not yield, so the job did not run") from None


def _returned(run: Run, value: object) -> Success | Outcome:
    task, job_id, token = run._task, run._job.id, run._token
    if run._completed:
        return Outcome(
            job_id, token, OutcomeKind.COMPLETED, delay=task.policy.retry_in(run.attempt)
        )
    try:
        data = task.signature.result.encode(value, task.result_label)
    except Exception as error:
        return Outcome(job_id, token, OutcomeKind.FAILED, Failure.of(error))
    sealed = run._engine.core.cipher.seal(data)
    if file_refs.MARKER in data or (run._job.metadata and run._metadata.needs_hooks):
        return Outcome(
            job_id, token, OutcomeKind.SUCCEEDED, result=sealed, files=file_refs.mentioned(data)
        )
    return Success(job_id, token, sealed, max(task.policy.keep, run._metadata.min_keep))


def _raised(run: Run, error: BaseException) -> Outcome:
    policy, job_id, token = run._task.policy, run._job.id, run._token
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is _MAIN:
        raise error  # Ctrl-C in a test that runs jobs inline
    if isinstance(error, asyncio.CancelledError) and run.cancelled:
        return Outcome(job_id, token, OutcomeKind.RELEASED)
    if isinstance(error, Snooze):
        return Outcome(job_id, token, OutcomeKind.RELEASED, delay=error.delay)
    if policy.breaker and policy.breaker._refused(error):
        return Outcome(job_id, token, OutcomeKind.RELEASED, delay=1.0, breaker=policy.breaker.name)
    if is_decode_error(error):
        # No traceback: those of validation libraries quote the arguments.
        failure = Failure.of(error, trace=False)
        skip = isinstance(error, MissingReference) and policy.missing == "skip"
        return Outcome(job_id, token, OutcomeKind.SKIPPED if skip else OutcomeKind.FAILED, failure)

    try:
        again = isinstance(error, Retry) or (not isinstance(error, Abort) and policy.retries(error))
    except BaseException as broken:
        error, again = broken, True
    asked = getattr(error, "delay", None) if isinstance(error, Retry) else None
    delay = policy.retry_in(run.attempt, asked) if again else None
    return Outcome(job_id, token, OutcomeKind.FAILED, Failure.of(error), delay)


_MAIN = threading.main_thread()

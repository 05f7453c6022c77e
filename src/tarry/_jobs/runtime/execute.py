"""Running one job's code, and turning whatever happens into an outcome."""

import asyncio
import logging
import re
import threading
from collections.abc import Awaitable
from contextlib import AsyncExitStack, ExitStack, contextmanager
from types import CoroutineType
from typing import Any

import msgspec

from tarry._codec import MissingReference
from tarry._core import callables
from tarry._guards.rules import leaves
from tarry._jobs.api.run import CURRENT, Run
from tarry._jobs.api.steps.run_log import StepLog
from tarry._jobs.features import file_refs
from tarry._jobs.model import payload
from tarry._jobs.model.control import Abort, Retry, Snooze
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.runtime import soft_timeout
from tarry._jobs.runtime.error_privacy import DECODE_ERRORS, is_decode_error, mark_decode_error
from tarry._jobs.runtime.group_items import Items
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._stores.contract import Claimed, Success

log = logging.getLogger("tarry")

_WRONG_LOOP = re.compile("attached to a different loop|bound to a different event loop")
_WRONG_LOOP_ADVICE = (
    ". Async jobs run on an event loop of their own. Open the connection in @app.on_start, "
    'or share your loop with `async with app.worker(loop="current")`'
)


def execute(run: Run) -> Success | Outcome:
    """Run a sync job. Call it in a fresh `Context`, so that nothing leaks between jobs."""
    CURRENT.set(run)
    task, carried, value = run._task, run._engine.core.carried, None
    items = task.item and Items(run, _returned, _raised)
    run._thread = threading.get_ident()
    try:
        if task.wrapped or run._engine.middleware or carried.scope:
            with ExitStack() as stack:
                if carried.scope:
                    stack.enter_context(carried.scope())
                encoded = _enter_context(run)
                _enter_middleware(run, stack)
                args, kwargs = ((items.decode(),), {}) if items else _decode(task, encoded)
                if items and not args[0]:
                    return items.succeeded(None)
                if task.policy.breaker:
                    stack.enter_context(task.policy.breaker)
                    run._passed_breaker = True
                if task.policy.soft_timeout and run._on_main_thread:
                    stack.enter_context(soft_timeout.on_main_thread(task.policy.soft_timeout))
                value = callables.finish(task.call(*args, **kwargs), run._job_loop)
                if items:
                    items.check(value)
                elif run._steps:  # so that the middleware sees a suspension that was swallowed
                    run._steps.suspension.check_not_suspended()
        else:
            args, kwargs = _decode(task, _enter_context(run))
            value = task.call(*args, **kwargs)
            if type(value) is CoroutineType:  # from a lambda or a wrapper that looked sync
                value = callables.finish(value, run._job_loop)
    except BaseException as error:
        return items.failed(_raised(run, error)) if items else _raised(run, error)
    return items.succeeded(value) if items else _returned(run, value)


async def aexecute(run: Run) -> Success | Outcome:
    """Run an async job, as a task with a fresh `Context`."""
    CURRENT.set(run)
    task, carried, value = run._task, run._engine.core.carried, None
    items = task.item and Items(run, _returned, _raised)
    run._thread, run._root = threading.get_ident(), asyncio.current_task()
    try:
        if task.wrapped or run._engine.middleware or carried.scope or run._metadata.timeout:
            async with AsyncExitStack() as stack:
                if carried.scope:
                    await stack.enter_async_context(carried.scope())
                encoded = await _aenter_context(run)
                _enter_middleware(run, stack)
                args, kwargs = (
                    ((await items.adecode(),), {}) if items else await _adecode(task, encoded)
                )
                if items and not args[0]:
                    return items.succeeded(None)
                if task.policy.breaker:
                    await stack.enter_async_context(task.policy.breaker)
                    run._passed_breaker = True
                run._timer = await stack.enter_async_context(asyncio.timeout(run._timeout))
                call = task.call(*args, **kwargs)
                soft = task.policy.soft_timeout
                value = await _with_its_steps(
                    run, soft_timeout.in_task(call, soft) if soft else call
                )
                if items:
                    items.check(value)
        else:
            args, kwargs = await _adecode(task, await _aenter_context(run))
            value = await _with_its_steps(run, task.call(*args, **kwargs))
    except BaseException as error:
        if run._timer and run._timer.expired():
            trace = Failure.of(error).traceback
            outcome = timed_out(task, run._job, run._token, run._timeout or 0, trace)
            outcome = _tell_listeners(run, error, outcome)
        else:
            outcome = _raised(run, error)
        return items.failed(outcome) if items else outcome
    return items.succeeded(value) if items else _returned(run, value)


async def _with_its_steps(run: Run, call: Awaitable[Any]) -> Any:
    """Await the job's function, and then what its steps have left running."""
    try:
        value = await call
    except BaseException as error:
        if run._steps:
            await run._steps.suspension.end(error)
        raise
    if run._steps:
        await run._steps.suspension.end(None)
    return value


def timed_out(
    task: Definition, job: Claimed, token: str, timeout: float, traceback: str = ""
) -> Outcome:
    failure = Failure("TimeoutError", f"stopped after {timeout:g} s", traceback)
    delay = task.policy.retry_job_in(job.attempt, JobMetadata.load(job.metadata))
    return Outcome(job.id, token, OutcomeKind.TIMED_OUT, failure, delay)


def unexpected(run: Run, error: BaseException) -> Outcome:
    """The outcome when `execute` itself raised. Without one, the job would stay running."""
    failure = Failure(type(error).__name__, "raised while tarry read the outcome of the job")
    return Outcome(run.id, run._token, OutcomeKind.FAILED, failure, run._retry_in())


def _enter_context(run: Run) -> msgspec.Raw:
    core = run._engine.core
    try:
        call = payload.unpack(core, run._job.payload)
        if call.context:
            core.carried.restore(call.context)
    except DECODE_ERRORS as error:
        mark_decode_error(error)
        raise
    return call.args


async def _aenter_context(run: Run) -> msgspec.Raw:
    core = run._engine.core
    try:
        call = payload.unpack(core, run._job.payload)
        if call.context:
            await core.carried.arestore(call.context)
    except DECODE_ERRORS as error:
        mark_decode_error(error)
        raise
    return call.args


def _decode(task: Definition, encoded: msgspec.Raw) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        return task.signature.decode(encoded)
    except DECODE_ERRORS as error:
        mark_decode_error(error)
        raise


async def _adecode(
    task: Definition, encoded: msgspec.Raw
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        return await task.signature.adecode(encoded)
    except DECODE_ERRORS as error:
        mark_decode_error(error)
        raise


def _enter_middleware(run: Run, stack: ExitStack | AsyncExitStack) -> None:
    for middleware in (*run._engine.middleware, *run._task.policy.middleware):
        try:
            stack.enter_context(contextmanager(middleware)(run))
        except RuntimeError as error:
            if not isinstance(error.__context__, StopIteration):
                raise
            name = callables.short_name(middleware)
            raise Abort(f"middleware {name} did not yield, so the job did not run") from None


def _returned(run: Run, value: object) -> Success | Outcome:
    task, job_id, token = run._task, run._job.id, run._token
    if run._completed:
        return Outcome(job_id, token, OutcomeKind.COMPLETED, delay=run._retry_in())
    if type(value) is Success or type(value) is Outcome:  # from an adapter in `contrib`
        return value
    if run._steps and run._steps.suspension.is_suspension(None):
        return _suspended(run, run._steps)
    data, problem = run._encode_result(value)
    sealed = run._engine.core.cipher.seal(data)
    if problem or file_refs.MARKER in data or run._saw_cancel:
        outcome = Outcome(job_id, token, OutcomeKind.SUCCEEDED, result=sealed, result_error=problem)
        outcome.files, outcome.saw_cancel = file_refs.mentioned(data), run._saw_cancel
        return outcome
    return Success(job_id, token, sealed, max(task.policy.keep, run._metadata.min_keep))


def _suspended(run: Run, steps: StepLog) -> Outcome:
    outcome = Outcome(run.id, run._token, OutcomeKind.SUSPENDED, waits=steps.suspension.waits or [])
    outcome.writes = steps.suspension.writes
    if steps.restart:
        outcome.restart, outcome.files = steps.restart
    return outcome


def _raised(run: Run, error: BaseException) -> Outcome:
    if run._steps and run._steps.suspension.is_suspension(error):
        return _suspended(run, run._steps)
    in_test = threading.current_thread() is _MAIN and not run._on_main_thread
    if isinstance(error, KeyboardInterrupt) and in_test:
        raise error  # Ctrl-C in a test that runs jobs inline
    return _tell_listeners(run, error, _outcome_of(run, error))


def _tell_listeners(run: Run, error: BaseException, outcome: Outcome) -> Outcome:
    run._error = error
    for listener in run._engine.outcome_listeners:
        try:
            listener(run, outcome)
        except Exception:
            log.exception("Could not report the error of job %s", run.id)
    return outcome


def _outcome_of(run: Run, error: BaseException) -> Outcome:
    policy, job_id, token = run._task.policy, run._job.id, run._token
    if isinstance(error, asyncio.CancelledError) and run.cancelled:
        return Outcome(job_id, token, OutcomeKind.RELEASED, cut_off=True)
    if isinstance(error, Snooze):
        return Outcome(job_id, token, OutcomeKind.RELEASED, delay=error.delay)
    if policy.breaker and policy.breaker._refused(error):
        refused = Outcome(job_id, token, OutcomeKind.RELEASED, delay=1.0)
        refused.breaker, refused.never_started = policy.breaker.name, not run._passed_breaker
        return refused
    if is_decode_error(error):
        # No traceback: those of validation libraries quote the arguments.
        failure = Failure.of(error, trace=False)
        skip = isinstance(error, MissingReference) and policy.missing == "skip"
        return Outcome(job_id, token, OutcomeKind.SKIPPED if skip else OutcomeKind.FAILED, failure)

    try:
        again = isinstance(error, Retry) or (not _aborts(error) and policy.retries(error))
    except BaseException as broken:
        error, again = broken, True
    asked = getattr(error, "delay", None) if isinstance(error, Retry) else None
    uncaught = run._steps.steps_behind(error) if run._steps else []
    delay = run._retry_in(asked) if again and not uncaught else None
    failure = Failure.of(error)
    if isinstance(error, RuntimeError) and _WRONG_LOOP.search(failure.message):
        failure.message += _WRONG_LOOP_ADVICE
    return Outcome(job_id, token, OutcomeKind.FAILED, failure, delay, uncaught=uncaught)


def _aborts(error: BaseException) -> bool:
    """Also inside the group that a `TaskGroup` raises."""
    return any(isinstance(leaf, Abort) for leaf in leaves(error))


_MAIN = threading.main_thread()

"""The steps that wait: `sleep`, `receive`, `call` and `gather`."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from msgspec.structs import replace

from tarry._codec import MAX_BYTES
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import (
    InvalidArgument,
    InvalidState,
    JobCancelled,
    JobFailed,
    ResultNotStored,
    SignalTimeout,
    TooLarge,
)
from tarry._guards.rules import waits
from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import Submission
from tarry._jobs.api.steps.run_log import StepLog
from tarry._jobs.api.steps.running import undo_with_value, undo_without_value
from tarry._jobs.api.steps.step import Step
from tarry._jobs.api.steps.suspension import BeforeWait, Operation
from tarry._jobs.features.workflows import children, log, values
from tarry._jobs.model.control import Abort
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.requests import (
    CheckWait,
    ChildCall,
    ReadChildren,
    ReadRecords,
    ReplayChildren,
    SaveStep,
    StartChildren,
)
from tarry._jobs.model.steps import MAX_CHILDREN, ChildResult, StepEntry, StepKind, Wait
from tarry._stores.contract import FINAL, State

_LOOK_AGAIN = 1.0
_FEW_CHILDREN = 100  # more would hold up the outcomes of other jobs
_MAX_BACKOFFS = 100  # that a child stores; the last one repeats


def _wait_until_over(
    steps: StepLog, number: int, entry: StepEntry, when: Duration | datetime | None, what: str
) -> Operation[StepEntry]:
    """Only the first run's `when` counts."""
    request = CheckWait(*steps.ids, number, entry)
    if entry.started_at:  # it is stored. A duration that the code computes may be negative by now.
        when = None
    if isinstance(when, datetime):
        entry.until = checks.instant(when, what)
    elif when is not None:
        request.delay = checks.seconds(when, what)
    while not entry.is_final:
        entry = (yield request).entry
        if not entry.is_final:
            yield Wait(number, request.entry.name, entry.kind, entry.until, entry.signals)
    return entry


def sleep(steps: StepLog, step: Step, until: Duration | datetime) -> Operation[None]:
    if until is None:
        raise InvalidArgument(f"step {step.name!r}: sleep() needs a duration or a datetime")
    number, entry, _ = steps.reach([step.name, *step.aliases], "sleep")
    yield from _wait_until_over(steps, number, entry, until, f"step {step.name!r}: the sleep")


def receive(
    steps: StepLog, step: Step, types: Mapping[str, Any], timeout: Duration | datetime | None
) -> Operation[tuple[str, Any]]:
    core, names = steps.run._engine.core, steps.repeat(step)
    number, entry, _ = steps.reach(names, "receive")
    if not entry.is_final:
        entry.signals = list(types)
    entry = yield from _wait_until_over(steps, number, entry, timeout, "timeout")
    if entry.error:
        raise steps.stored_error(number, SignalTimeout(entry.error.message))
    signal = entry.signals[0]
    codec = core.codec.value(types.get(signal, Any))
    return signal, (yield partial(values.decode, core, names[0], codec, entry.value or b""))


def gather(
    steps: StepLog, step: Step, kind: StepKind, calls: Iterable[Call[Any]], fail_fast: bool
) -> Operation[list[Any]]:
    number, entry, is_new = steps.reach([step.name, *step.aliases], kind)
    counter_key = log.counter_key(steps.ids[0], number)
    if is_new:
        entry.undo = undo_without_value(step)
        if child_calls := (yield partial(_child_calls, steps, step, calls)):
            start = StartChildren(*steps.ids, number, entry, child_calls)
            wait = Wait(number, step.name, kind, for_children=True, fail_fast=fail_fast)
            # Only a feature can refuse a call. The job's code must then get the error.
            is_safe = len(child_calls) <= _FEW_CHILDREN and all(c.is_plain for c in child_calls)
            entry = (yield BeforeWait(start, wait) if is_safe else start).entry
            yield wait
        else:
            entry = replace(entry, state=State.SUCCEEDED, results=[])
            yield SaveStep(*steps.ids, number, entry, 0)
    elif entry.replays_children:
        entry = yield from _replay_children(steps, number, entry)
        steps.counters.pop(counter_key, None)

    results = entry.results
    if not entry.is_final:
        results = yield from _await_children(steps, number, entry, fail_fast)
        entry = yield partial(_ended_entry, steps, step, entry, results, fail_fast)
        all_ended = all(result.state in FINAL for result in results)
        yield SaveStep(*steps.ids, number, entry, children_ended=all_ended)
    if entry.error:
        raise steps.stored_error(number, _error_of(entry.error.type, entry.error.message))
    if results is None and entry.children:
        results = (yield ReadChildren(*steps.ids, entry.children.ids())).results
    decoded: list[Any] = yield partial(_values, steps, number, step, results or [], fail_fast)
    return decoded


def _child_calls(steps: StepLog, step: Step, given: Iterable[Call[Any]]) -> list[ChildCall]:
    if not isinstance(given, Iterable):
        raise Abort(f"step {step.name!r}: gather() takes a list of calls. For one, use call()")
    calls = list(islice(given, MAX_CHILDREN + 1))
    if len(calls) > MAX_CHILDREN:
        raise TooLarge(f"step {step.name!r} has over {MAX_CHILDREN:,} calls: gather them in parts")
    submission = Submission(steps.run._engine, calls, None)
    if submission.connection is not None:
        raise InvalidArgument(
            f"step {step.name!r}: a child is stored with its step, so it takes no connection="
        )
    if step.undo and calls[0]._settings.key:
        raise Abort(
            f"step {step.name!r} has an undo, so its call takes no key=. After the undo, a replay "
            "would find the old job and not do the work again"
        )
    jobs = list(map(Call._job, calls, submission.ids))
    if step.attempts:  # only `call` has them
        metadata = JobMetadata.load(jobs[0].metadata)
        metadata.attempts = step.attempts
        if step.backoff is not None:
            failures = range(1, min(step.attempts, _MAX_BACKOFFS))
            metadata.backoff = [checks.seconds(waits(step.backoff)(n), "backoff") for n in failures]
        jobs[0].metadata = metadata.dump()
    return [
        ChildCall(job, call._settings.timed, call._plain)
        for job, call in zip(jobs, calls, strict=True)
    ]


def _replay_children(steps: StepLog, number: int, entry: StepEntry) -> Operation[StepEntry]:
    def try_replay() -> StepEntry | None:
        try:
            return steps.suspension.link.ask(ReplayChildren(*steps.ids, number, entry)).entry
        except InvalidState:  # a child's own undos are pending, or its unique twin has not ended
            return None

    while (replayed := (yield try_replay)) is None:
        yield Wait(number, entry.name, entry.kind, delay=_LOOK_AGAIN)
    return replayed  # type: ignore[no-any-return]


def _await_children(
    steps: StepLog, number: int, entry: StepEntry, fail_fast: bool
) -> Operation[list[ChildResult]]:
    assert entry.children is not None
    key = log.counter_key(steps.ids[0], number)
    while True:
        counter = steps.counters.pop(key, None)
        counter = counter or (yield ReadRecords(*steps.ids, [key])).records.get(key)
        if counter and not children.decode_counter(counter).is_over(fail_fast):
            yield Wait(number, entry.name, entry.kind, for_children=True, fail_fast=fail_fast)
            continue
        results: list[ChildResult] = (yield ReadChildren(*steps.ids, entry.children.ids())).results
        if all(r.state in FINAL for r in results) or (fail_fast and _first_failed(results)):
            return results
        yield Wait(number, entry.name, entry.kind, delay=_LOOK_AGAIN)  # one was replayed just now


def _first_failed(results: list[ChildResult]) -> ChildResult | None:
    return next((r for r in results if r.state in (State.FAILED, State.CANCELLED)), None)


def _ended_entry(
    steps: StepLog, step: Step, entry: StepEntry, results: list[ChildResult], fail_fast: bool
) -> StepEntry:
    if fail_fast and (failed := _first_failed(results)):
        error = _child_error(step, failed)
        return replace(entry, state=State.FAILED, error=Failure(type(error).__name__, str(error)))
    size = sum(len(result.result or result.problem or "") for result in results)
    entry = replace(entry, state=State.SUCCEEDED, results=results if size <= MAX_BYTES else None)
    if entry.undo and step.undo and not results[0].problem:
        entry.undo = undo_with_value(step, _value(steps, step, results[0]))
    return entry


def _error_of(kind: str, message: str) -> Exception:
    return JobCancelled(message) if kind == JobCancelled.__name__ else JobFailed(message)


def _child_error(step: Step, result: ChildResult) -> Exception:
    kinds = {State.CANCELLED: JobCancelled, State.SUCCEEDED: ResultNotStored}
    return kinds.get(result.state, JobFailed)(f"step {step.name!r}: {result.problem}")


def _value(steps: StepLog, step: Step, result: ChildResult) -> Any:
    engine = steps.run._engine
    if result.result is None or engine.core.cipher.open(result.result) == b"null":
        return None
    task = engine.tasks.get(result.task)
    codec = task.signature.result if task else engine.core.codec.value(Any)
    return values.decode(engine.core, step.name, codec, result.result)


def _values(
    steps: StepLog, number: int, step: Step, results: list[ChildResult], fail_fast: bool
) -> list[Any]:
    found = []
    for result in results:
        if result.problem is None:
            found.append(_value(steps, step, result))
            continue
        found.append(error := steps.stored_error(number, _child_error(step, result)))
        if fail_fast:
            raise error
    return found

"""Unwinding a job: cancelling its children, and then undoing its steps, last step first.

A record holds how far that has come. Each call of `advance` does a bounded part of it.
"""

import msgspec

from tarry._codec import as_arguments
from tarry._core.alerting import post_alert
from tarry._core.ids import new_id
from tarry._errors import TarryError
from tarry._jobs.features.ordered import OrderMetadata, held_keys
from tarry._jobs.features.workflows import children, log
from tarry._jobs.features.workflows.children import ChildMetadata
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.features.workflows.waiting import ChildCounter
from tarry._jobs.model import payload
from tarry._jobs.model.steps import StepEntry, Undo
from tarry._jobs.state import adding, lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, State

WAIT_QUEUE = "undo"  # for a job that is replayed from a step, until the later steps are undone
_CHILDREN_AT_ONCE = 500
_STEPS_AT_ONCE = 32


class Unwinding(msgspec.Struct):
    start: int  # the number of the earliest step to undo
    end: int  # the steps from this number on are done
    to_cancel: list[int]  # the steps whose children are still to be cancelled
    cancelled: int = 0  # how many children of the last of those have been


def load(tx: JobTransaction, job_id: str) -> Unwinding | None:
    return tx.load_record(log.unwinding_key(job_id), Unwinding)


def begin(tx: JobTransaction, job: LoadedJob, start: int) -> None:
    own = job.metadata.of(WorkflowMetadata)
    if load(tx, job.row.id) is None:
        children.count_unwinding(tx, job, +1)
    to_cancel = [number for number in own.open if number >= start]
    tx.save_record(log.unwinding_key(job.row.id), Unwinding(start, own.end, to_cancel))
    set_timer(tx, log.TIMER, job.row.id)


def advance(engine: Engine, tx: JobTransaction, job: LoadedJob) -> bool:
    """Do the next part. Return False if there is none, or if another job has to end first."""
    job_id, own = job.row.id, job.metadata.of(WorkflowMetadata)
    if (state := load(tx, job_id)) is None or job.needs_newer_release:
        return False
    if state.to_cancel:
        _cancel_children(engine, tx, job, state)
    elif _has_running_children(tx, job, state):
        return False
    elif own.has_undo and state.end > max(state.start, own.first):
        return _undo_next(engine, tx, job, state)
    else:
        tx.save_record(log.unwinding_key(job_id), None)
        children.count_unwinding(tx, job, -1)
        if job.row.wait_queue == WAIT_QUEUE:
            log.forget_from(tx, job, state.start)
            job.row.queued_at = tx.now
            lifecycle.move(tx, job, State.READY)
        return True
    tx.save_record(log.unwinding_key(job_id), state)
    set_timer(tx, log.TIMER, job_id)
    return True


def _cancel_children(engine: Engine, tx: JobTransaction, job: LoadedJob, state: Unwinding) -> None:
    verb = {State.FAILED: "failed", State.CANCELLED: "was cancelled"}
    reason = f"its parent job {job.row.id} {verb.get(job.row.state, 'was replayed')}"
    room = _CHILDREN_AT_ONCE
    for number in state.to_cancel[: -_STEPS_AT_ONCE - 1 : -1]:
        entry = log.load(tx, job.row.id, number)
        ids = entry.children.ids()[state.cancelled :] if entry and entry.children else []
        for child in [child for child in map(tx.job, ids[:room]) if child]:
            if child.metadata.of(ChildMetadata).parent == (job.row.id, number):
                lifecycle.cancel(engine, tx, child, reason)
        if len(ids) > room:
            state.cancelled += room
            return
        room, state.cancelled = room - len(ids), 0
        state.to_cancel.pop()


def _has_running_children(tx: JobTransaction, job: LoadedJob, state: Unwinding) -> bool:
    own = job.metadata.of(WorkflowMetadata)
    numbers = [n for n in (*own.open, *own.uncaught) if n >= state.start]
    counters = [tx.load_record(log.counter_key(job.row.id, n), ChildCounter) for n in numbers]
    return any(c.left > c.duplicates_left or c.unwinding > 0 for c in counters if c)


def _undo_next(engine: Engine, tx: JobTransaction, job: LoadedJob, state: Unwinding) -> bool:
    job_id, first = job.row.id, job.metadata.of(WorkflowMetadata).first
    numbers = range(state.end - 1, max(state.start, first) - 1, -1)[:_STEPS_AT_ONCE]
    for number, entry in [(number, log.load(tx, job_id, number)) for number in numbers]:
        if entry and entry.undo and entry.undo.state not in FINAL:
            if entry.undo.state is not None and not _repair_undo_state(tx, entry.undo):
                return False
            if entry.undo.state is None and _enqueue(engine, tx, job, number, entry, entry.undo):
                tx.save_record(log.unwinding_key(job_id), state)
                return True
            log.save(tx, job_id, number, entry)
        state.end = number
    tx.save_record(log.unwinding_key(job_id), state)
    set_timer(tx, log.TIMER, job_id)
    return True


def _repair_undo_state(tx: JobTransaction, undo: Undo) -> bool:
    """Return whether the undo job has ended without saying so. Only an old release does that."""
    job = tx.job(undo.job.id)
    if job and (job.row.state not in FINAL or job.metadata.hooks_deferred):
        return False
    undo.state = job.row.state if job else State.CANCELLED
    return True


def _enqueue(
    engine: Engine, tx: JobTransaction, job: LoadedJob, number: int, entry: StepEntry, undo: Undo
) -> bool:
    """Enqueue the undo, if the step has finished."""
    new = msgspec.structs.replace(undo.job, id=new_id(), min_format=max(undo.job.min_format, 2))
    if not new.payload:
        if (value := _value_of(tx, entry)) is None:
            return False
        new.payload = _payload_from(engine, tx, job, undo.parameter, value)
    new.owner = new.owner or job.row.owner
    undo_job = LoadedJob(new.row(tx.now))
    undo_job.metadata.of(ChildMetadata).undoes = job.row.id, number
    order = undo_job.metadata.of(OrderMetadata)
    if order.key in held_keys(job.metadata):  # it would wait for a job that waits for it
        order.key = None
    undo.job.id, undo.state = new.id, State.READY
    log.save(tx, job.row.id, number, entry)
    adding.add(engine, tx, undo_job, engine.tasks.get(new.task))
    return True


def _value_of(tx: JobTransaction, entry: StepEntry) -> bytes | None:
    """A call has finished once its child has succeeded, even if the job has not resumed since."""
    if entry.children is None or entry.value is not None:
        return entry.value
    child = tx.job(entry.children.ids()[0])
    return child.row.result if child and child.row.state is State.SUCCEEDED else None


def _payload_from(
    engine: Engine, tx: JobTransaction, job: LoadedJob, parameter: str, value: bytes
) -> bytes:
    core = engine.core
    try:
        args = msgspec.Raw(as_arguments(parameter, core.cipher.open(value)))
        context = payload.unpack(core, tx.payload(job)).context
    except TarryError:
        if not engine.tasks:
            raise  # this process lacks the key, so a worker has to do it
        return value  # the undo job then fails with the same error, which someone is told of
    return core.cipher.seal(msgspec.json.encode(payload.Payload(args, context)))


def keep_result(tx: JobTransaction, child: LoadedJob, result: bytes | None) -> None:
    """A cancelled child has returned all the same. Its work is done, so it needs its undo."""
    step = child.metadata.of(ChildMetadata).parent
    if step and (entry := log.load(tx, *step)) and entry.undo:
        entry.value = result
        log.save(tx, *step, entry)


def on_undo_changed(tx: JobTransaction, job: LoadedJob, state: State) -> None:
    """An undo job has ended, or has been replayed."""
    if (step := job.metadata.of(ChildMetadata).undoes) is None:
        return
    entry = log.load(tx, *step)
    if entry and entry.undo and entry.undo.job.id == job.row.id:
        entry.undo.state = state
        log.save(tx, *step, entry)
        set_timer(tx, log.TIMER, step[0])
    if state in (State.FAILED, State.CANCELLED):
        why = job.metadata.reason or job.metadata.errors[-1]
        what = f"step {entry.name!r}" if entry else "a step"
        message = f"{what} of job {step[0]} was not undone: job {job.row.id} is {state}: {why}"
        post_alert(tx.raw, "undo_failed", job.row.task, message, job.row.id)

"""Suspending a job, and resuming it.

A job that only sleeps is scheduled. Any other is waiting, with a timer if it has a deadline.
"""

from collections.abc import Sequence

import msgspec

from tarry._jobs.features.workflows import log, signals
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.steps import StepEntry, Wait
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.timers import set_timer, timer_key
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import State

WAIT_QUEUE = "step"
_TIMER_ROUNDING = 1e-5  # a timer's key holds its time to the microsecond


class ChildCounter(msgspec.Struct, omit_defaults=True):
    """Counts the children of one step. While it exists, they are not pruned."""

    left: int = 0  # those that have not ended
    duplicates_left: int = 0  # those of `left` that the step did not enqueue
    failed: int = 0  # or cancelled
    unwinding: int = 0

    def is_over(self, fail_fast: bool) -> bool:
        return self.left <= 0 or (fail_fast and self.failed > 0)


def _is_over(tx: JobTransaction, job: LoadedJob, wait: Wait) -> bool:
    if wait.for_children:
        counter = tx.load_record(log.counter_key(job.row.id, wait.number), ChildCounter)
        return counter is None or counter.is_over(wait.fail_fast)
    mailbox = job.metadata.of(WorkflowMetadata).mailbox
    is_due = wait.until is not None and wait.until <= tx.now
    return is_due or any(name in mailbox for name in wait.signals)


def suspend(engine: Engine, tx: JobTransaction, job: LoadedJob, waits: Sequence[Wait]) -> None:
    """Stop a running job until one of its waits is over, which it may be already."""
    own = log.mark(tx, job)
    own.slept_until = None
    if not lifecycle.end_stretch(engine, tx, job):
        return
    waits = [
        w if w.delay is None else msgspec.structs.replace(w, until=tx.now + w.delay, delay=None)
        for w in waits
    ]
    times = [at for at in (lifecycle.expiry(job), *(w.until for w in waits)) if at is not None]
    deadline = min(times, default=None)
    over = [_is_over(tx, job, wait) for wait in waits]  # all, so that one more read is enough
    if not waits or any(over) or (deadline is not None and deadline <= tx.now):
        job.row.queued_at = tx.now
        lifecycle.move(tx, job, State.READY)
        return
    own.waits = waits
    if deadline is not None and not any(wait.signals or wait.for_children for wait in waits):
        job.row.run_at, own.slept_until = deadline, min(wait.until or 0 for wait in waits)
        lifecycle.move(tx, job, State.SCHEDULED)
        return
    if deadline is not None and deadline < lifecycle.NEVER:
        own.deadline = deadline
        set_timer(tx, log.TIMER, job.row.id, deadline)
    lifecycle.move(tx, job, State.WAITING, WAIT_QUEUE)


def clear(tx: JobTransaction, job: LoadedJob) -> None:
    """The job is no longer suspended."""
    own = job.metadata.of(WorkflowMetadata)
    if own.deadline is not None:
        tx.delete(timer_key(log.TIMER, job.row.id, own.deadline))
    own.waits, own.deadline = [], None


def resume_if_over(tx: JobTransaction, job: LoadedJob, number: int | None = None) -> bool:
    """Make a waiting job ready if a wait is over. With `number`, look only at that step's wait."""
    if job.row.wait_queue != WAIT_QUEUE or job.needs_newer_release:
        return False
    own = job.metadata.of(WorkflowMetadata)
    is_due = own.deadline is not None and own.deadline <= tx.now + _TIMER_ROUNDING
    over = [_is_over(tx, job, wait) for wait in own.waits if number in (None, wait.number)]
    if own.waits and not (is_due or any(over)):
        return False
    _resume(tx, job)
    return True


def on_signal(tx: JobTransaction, job: LoadedJob, name: str) -> None:
    waits = job.metadata.of(WorkflowMetadata).waits
    if job.row.wait_queue == WAIT_QUEUE and any(name in wait.signals for wait in waits):
        _resume(tx, job)


def _resume(tx: JobTransaction, job: LoadedJob) -> None:
    clear(tx, job)
    job.row.queued_at = tx.now
    lifecycle.move(tx, job, State.READY)


def end_backoff(tx: JobTransaction, job: LoadedJob) -> None:
    """Resume a suspended job as if the first backoff of its steps were over. For tests."""
    own = job.metadata.of(WorkflowMetadata)
    if backoffs := [wait.until for wait in own.waits if wait.kind == "step" and wait.until]:
        own.slept_until = min(backoffs)
        _resume(tx, job)


def check(tx: JobTransaction, job: LoadedJob, entry: StepEntry) -> bool:
    """End the wait of a sleep, a receive or a backoff if it is over. Return whether it was."""
    own = job.metadata.of(WorkflowMetadata)
    is_due = entry.until is not None and entry.until <= tx.now
    if entry.until is not None and entry.until == own.slept_until and entry.kind != "receive":
        is_due, own.slept_until = True, None
    if entry.kind == "receive":
        if taken := signals.take(tx, job, entry.signals, entry.until):
            entry.state, entry.signals, entry.value = State.SUCCEEDED, [taken[0]], taken[1]
        elif is_due:
            message = f"step {entry.name!r}: no signal {_listed(entry.signals)} came in time"
            entry.state, entry.error = State.FAILED, Failure("SignalTimeout", message, at=tx.now)
    elif is_due:
        entry.state = State.SUCCEEDED if entry.kind == "sleep" else State.RUNNING
    if entry.is_final:
        entry.finished_at = tx.now
    return entry.state is not State.WAITING


def describe(waits: Sequence[Wait]) -> str:
    """What a suspended job waits for, as `JobStatus.reason` says it."""
    more = f", and {len(waits) - 3:,} more" if len(waits) > 3 else ""
    return f"waiting for {', and for '.join(map(_describe, waits[:3]))}{more}"


def _describe(wait: Wait) -> str:
    if not wait.name:
        return "the store, which did not answer"
    if wait.signals:
        in_step = "" if wait.signals == [wait.name] else f" in step {wait.name!r}"
        return f"the signal {_listed(wait.signals)}{in_step}"
    what = {"sleep": "the end", "step": "the next attempt", "call": "the child"}
    return f"{what.get(wait.kind, 'the children')} of step {wait.name!r}"


def _listed(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names))

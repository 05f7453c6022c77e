"""The job state machine. Apart from the store's fast paths, every move is made here."""

from msgspec.structs import replace

from tarry._core.alerting import post_alert
from tarry._jobs.change import INTERRUPT, Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.notes import Failure
from tarry._jobs.policy import KEEP, KEEP_FAILED
from tarry._stores.contract import FINAL, State

_IN_LINE = {State.WAITING, State.SCHEDULED, State.READY}
MOVES = {
    State.WAITING: {*_IN_LINE, State.CANCELLED},
    State.SCHEDULED: {State.READY, State.WAITING, State.CANCELLED},
    State.READY: {State.RUNNING, State.WAITING, State.CANCELLED},
    State.RUNNING: {*_IN_LINE, *FINAL},
    State.SUCCEEDED: {State.READY},
    State.FAILED: {State.READY},
    State.CANCELLED: {State.READY},
}

MAX_ERRORS = 100
_TRACEBACKS = 20
_NEVER = 1e18


def move(change: Change, job: Entry, state: State, gate: str | None = None) -> None:
    assert state in MOVES[job.row.state], f"a job cannot go from {job.row.state} to {state}"
    job.row.state, job.row.gate = state, gate
    change.save(job)


def line_up(change: Change, job: Entry) -> None:
    """Make the job ready, or scheduled if it is not due yet."""
    move(change, job, State.SCHEDULED if job.row.due > change.now else State.READY)


def unblock(change: Change, job: Entry) -> None:
    """Put a waiting job at the back of its queue, or schedule it if its own delay is not over."""
    delayed = job.row.due > job.row.enqueued_at
    job.row.due = max(job.row.due, change.now) if delayed else change.now
    line_up(change, job)


def wake(change: Change, job: Entry) -> None:
    """Make a parked job ready. It keeps its place, and no record counts it as waiting any more."""
    job.notes.parked = None
    move(change, job, State.READY)


def deadline(job: Entry) -> float | None:
    """When the job expires."""
    if job.notes.expires_in is not None:
        return job.row.enqueued_at + job.notes.expires_in
    return job.notes.expires_at


def worker_of(token: str) -> str:
    return token.rpartition("/")[0]


def note_error(change: Change, job: Entry, failure: Failure) -> None:
    errors = job.notes.errors
    errors.append(replace(failure, attempt=job.row.attempt, at=change.now))
    # Bounded, because a task may allow any number of attempts.
    del errors[:-MAX_ERRORS]
    for old in errors[:-_TRACEBACKS]:
        old.traceback = ""


def put_back(
    engine: Engine, change: Change, job: Entry, delay: float | None = None, *, refund: bool = True
) -> None:
    """Return a running job to the line: after `delay`, or with None to its old place."""
    if refund:
        job.row.attempt -= 1
    if job.notes.reason:
        end(engine, change, job, State.CANCELLED)
        return
    leave(engine, change, job)
    if delay is None:
        job.row.due = min(job.row.due, change.now)  # the store's clock may have stepped back
    else:
        job.row.due = min(change.now + delay, deadline(job) or change.now + delay)
    line_up(change, job)


def park(change: Change, job: Entry, gate: str) -> None:
    """Make a job wait at a gate. One that was claimed has not started, so loses no attempt."""
    if job.row.state is State.RUNNING:
        job.row.attempt -= 1
        if not job.row.attempt:
            job.row.started_at = job.row.token = None
    move(change, job, State.WAITING, gate)


def end(engine: Engine, change: Change, job: Entry, state: State) -> None:
    if job.notes.reason:
        state, job.row.result = State.CANCELLED, None
    leave(engine, change, job)
    close(engine, change, job, state)
    if state is State.FAILED:
        message = f"job {job.row.id} failed on attempt {job.row.attempt}: {job.notes.errors[-1]}"
        post_alert(change.tx, "job_failed", job.row.task, message, job.row.id)
    for feature in engine.features:
        feature.ended(change, job)


def close(engine: Engine, change: Change, job: Entry, state: State) -> None:
    """Make the job final, without telling the features."""
    task = engine.tasks.get(job.row.task)
    own = task.keep if task else job.notes.keep
    keep = max(KEEP if own is None else own, job.notes.min_keep)
    if state is State.FAILED or job.notes.blocked:
        keep = max(keep, KEEP_FAILED)
    job.row.finished_at, job.row.due = change.now, change.now + keep
    move(change, job, state)


def settle(engine: Engine, change: Change, job: Entry) -> None:
    """Tell the features about a job that ended inside a caller's transaction."""
    if job.notes.unsettled and not job.needs_newer_release:
        job.notes.unsettled = False
        leave(engine, change, job)
        for feature in engine.features:
            feature.ended(change, job)
        change.save(job)


def cancel(engine: Engine, change: Change, job: Entry, reason: str) -> bool:
    """A running job stays running until its run is over, so that a replay cannot overlap it."""
    if job.row.state in FINAL or job.needs_newer_release:
        return False
    job.notes.reason = job.notes.reason or reason
    if job.row.state is State.RUNNING:
        interrupt(change, job)
        change.save(job)
    else:
        end(engine, change, job, State.CANCELLED)
    return True


def interrupts(worker: str) -> str:
    return f"interrupt/{worker}/"


def interrupt(change: Change, job: Entry) -> None:
    """Ask the worker that has this job to stop it."""
    token = job.row.token or ""
    change.tx.put(interrupts(worker_of(token)) + job.row.id, token.encode(), change.now + 3600)
    change.hints.add(INTERRUPT)


def replay(engine: Engine, change: Change, job: Entry) -> None:
    """Give a final job a fresh set of attempts. Its errors stay as history."""
    if job.needs_newer_release:
        return
    settle(engine, change, job)
    row, notes, was = job.row, job.notes, replace(job.row)
    row.attempt, row.due = 0, change.now
    row.token = row.started_at = row.finished_at = row.result = None
    notes.progress = notes.reason = notes.expires_in = None
    notes.expires_at = _NEVER  # asked for now, so the task's `expires` no longer applies
    notes.suspect, notes.blocked, notes.crashes, notes.losses = False, False, 0, 0
    notes.crash_group = 1
    move(change, job, State.READY)
    for feature in engine.features:
        feature.replayed(change, job, was)


def remove(engine: Engine, change: Change, job: Entry) -> None:
    settle(engine, change, job)
    for feature in engine.features:
        feature.pruning(change, job)
    change.remove(job)


def leave(engine: Engine, change: Change, job: Entry) -> None:
    job.notes.on_trial = False
    for feature in engine.features:
        feature.leaving(change, job)

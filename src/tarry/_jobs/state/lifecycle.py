"""The job state machine. Apart from the store's fast paths, every move is made here."""

from msgspec.structs import replace

from tarry._core.alerting import post_alert
from tarry._errors import InvalidState
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.policy import KEEP, KEEP_FAILED
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import INTERRUPT, JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, State

_NOT_STARTED = {State.WAITING, State.SCHEDULED, State.READY}
MOVES = {
    State.WAITING: {*_NOT_STARTED, State.CANCELLED},
    State.SCHEDULED: {State.READY, State.WAITING, State.CANCELLED},
    State.READY: {State.RUNNING, State.WAITING, State.CANCELLED},
    State.RUNNING: {*_NOT_STARTED, *FINAL},
    State.SUCCEEDED: {State.READY},
    State.FAILED: {State.READY},
    State.CANCELLED: {State.READY},
}

KILL = "kill/"  # in the key of an interrupt, before the job's id
MAX_ERRORS = 100
_TRACEBACKS = 20
NEVER = 1e18


def move(tx: JobTransaction, job: LoadedJob, state: State, wait_queue: str | None = None) -> None:
    assert state in MOVES[job.row.state], f"a job cannot go from {job.row.state} to {state}"
    job.row.state, job.row.wait_queue = state, wait_queue
    tx.save(job)


def make_ready(tx: JobTransaction, job: LoadedJob) -> None:
    """Make the job ready, or scheduled if its time has not come."""
    move(tx, job, State.SCHEDULED if job.row.run_at > tx.now else State.READY)


def claim(tx: JobTransaction, job: LoadedJob, token: str) -> None:
    """Do for one ready job what `Store.claim` does."""
    job.row.attempt, job.row.token, job.row.started_at = job.row.attempt + 1, token, tx.now
    move(tx, job, State.RUNNING)


def put_back(tx: JobTransaction, job: LoadedJob) -> None:
    """Undo the claim of a job that is being admitted. It keeps any room that a limit has for it."""
    job.row.attempt -= 1
    if not job.row.attempt:
        job.row.started_at = job.row.token = None
    move(tx, job, State.READY)


def block(tx: JobTransaction, job: LoadedJob, wait_queue: str) -> None:
    """Put the job in a wait queue, which the record of the same name counts.

    A claimed job that is blocked has not started, so it loses no attempt.
    """
    if job.row.state is State.RUNNING:
        put_back(tx, job)
    job.metadata.blocked_by = wait_queue
    move(tx, job, State.WAITING, wait_queue)


def unblock(tx: JobTransaction, job: LoadedJob) -> None:
    """Make a blocked job ready, at its old place in its queue. No record counts it any more."""
    job.metadata.blocked_by = None
    move(tx, job, State.READY)


def end_wait(tx: JobTransaction, job: LoadedJob) -> None:
    """Put a waiting job at the back of its queue, or schedule it if its own delay is not over."""
    delayed = job.row.run_at > job.row.enqueued_at
    job.row.run_at = max(job.row.run_at, tx.now) if delayed else tx.now
    make_ready(tx, job)


def run_now(tx: JobTransaction, job: LoadedJob) -> None:
    """End the delay or the backoff of a scheduled job."""
    if job.row.state is State.SCHEDULED:
        job.row.queued_at = tx.now
        move(tx, job, State.READY)
    elif job.row.state is not State.READY:  # its time may have come a moment ago
        raise InvalidState(f"job {job.row.id} is {job.row.state}, so it has no delay to end")


def expiry(job: LoadedJob) -> float | None:
    if job.metadata.expires_in is not None:
        return job.row.enqueued_at + job.metadata.expires_in
    return job.metadata.expires_at


def worker_of(token: str) -> str:
    return token.rpartition("/")[0]


def add_error(tx: JobTransaction, job: LoadedJob, failure: Failure, reported: bool = False) -> None:
    if not reported:
        tx.unreported.append((job.row, failure))
    errors = job.metadata.errors
    errors.append(replace(failure, attempt=job.row.attempt, at=tx.now))
    # Bounded, because a task may allow any number of attempts.
    del errors[:-MAX_ERRORS]
    for old in errors[:-_TRACEBACKS]:
        old.traceback = ""


def requeue(
    engine: Engine,
    tx: JobTransaction,
    job: LoadedJob,
    delay: float | None = None,
    *,
    count_attempt: bool = False,
) -> None:
    """Return a running job to its queue: after `delay`, or with None to its old place."""
    if not count_attempt:
        job.row.attempt -= 1
    if job.metadata.reason:
        finalize(engine, tx, job, State.CANCELLED)
        return
    release_resources(engine, tx, job)
    if delay is None:
        job.row.queued_at = min(job.row.queued_at, tx.now)  # the clock may have stepped back
    else:
        job.row.run_at = min(tx.now + delay, expiry(job) or tx.now + delay)
    make_ready(tx, job)


def end_stretch(engine: Engine, tx: JobTransaction, job: LoadedJob) -> bool:
    """Begin to suspend a running job. Return False if it has ended, because it was cancelled."""
    job.row.attempt -= 1
    if job.metadata.reason:
        finalize(engine, tx, job, State.CANCELLED)
        return False
    release_resources(engine, tx, job)
    _forget_crashes(job)  # or those of a long life would add up
    task = engine.tasks.get(job.row.task)
    if task and expiry(job) is None:  # it was sent by name
        job.metadata.expires_in = task.policy.expires
    return True


def _forget_crashes(job: LoadedJob) -> None:
    metadata = job.metadata
    metadata.crash_suspect, metadata.crash_group = False, 1
    metadata.crashes = metadata.lease_expirations = 0
    metadata.group_size = None


def fail_if_cut_off(engine: Engine, tx: JobTransaction, job: LoadedJob, failure: Failure) -> bool:
    """Fail a job whose run was cut off, if it must not run again. Return whether it has ended."""
    if all(feature.may_run_again(job) for feature in engine.features):
        return False
    add_error(tx, job, failure)
    finalize(engine, tx, job, State.FAILED)
    return True


def finalize(engine: Engine, tx: JobTransaction, job: LoadedJob, state: State) -> None:
    """End the job and tell the features. If it was asked to cancel, it ends as cancelled."""
    if job.metadata.reason:
        state, job.row.result = State.CANCELLED, None
    release_resources(engine, tx, job)
    set_final_state(engine, tx, job, state)
    if state is State.FAILED:
        error = job.metadata.errors[-1]
        message = f"job {job.row.id} failed on attempt {job.row.attempt}: {error}"
        post_alert(tx.raw, "job_failed", job.row.task, message, job.row.id)
    for feature in engine.features:
        feature.on_end(tx, job)


def set_final_state(engine: Engine, tx: JobTransaction, job: LoadedJob, state: State) -> None:
    """End the job without telling the features."""
    move(tx, job, state)
    job.row.finished_at, job.row.delete_at = tx.now, tx.now + keep_for(engine, job)


def keep_for(engine: Engine, job: LoadedJob) -> float:
    """Return for how long a job is kept after it has ended."""
    task = engine.tasks.get(job.row.task)
    own = task.keep if task else job.metadata.keep
    keep = max(KEEP if own is None else own, job.metadata.min_keep)
    return (
        max(keep, KEEP_FAILED) if job.row.state is State.FAILED or job.metadata.revivable else keep
    )


def release_resources(engine: Engine, tx: JobTransaction, job: LoadedJob) -> None:
    job.metadata.quarantined = False
    for feature in engine.features:
        feature.on_release(tx, job)


def run_deferred_hooks(engine: Engine, tx: JobTransaction, job: LoadedJob) -> None:
    """Tell the features about a job that ended inside a user's transaction."""
    if job.metadata.hooks_deferred and not job.needs_newer_release:
        job.metadata.hooks_deferred = False
        release_resources(engine, tx, job)
        for feature in engine.features:
            feature.on_end(tx, job)
        tx.save(job)


def cancel(
    engine: Engine, tx: JobTransaction, job: LoadedJob, reason: str, *, kill: bool = False
) -> bool:
    """Cancel the job, and return False if it had already ended.

    A running job stays running until its run is over, so that a replay cannot overlap that run.
    """
    if job.row.state in FINAL or job.needs_newer_release:
        return False
    job.metadata.reason = job.metadata.reason or reason
    if job.row.state is State.RUNNING:
        interrupt(tx, job, kill=kill)
        tx.save(job)
    else:
        finalize(engine, tx, job, State.CANCELLED)
    return True


def interrupts(worker: str) -> str:
    """Return the key prefix of the records that ask this worker to stop a job."""
    return f"interrupt/{worker}/"


def interrupt(tx: JobTransaction, job: LoadedJob, *, kill: bool = False) -> None:
    """Ask the worker that has this job to stop it. With `kill`, even by killing its process."""
    token = job.row.token or ""
    tx.put(interrupts(worker_of(token)) + KILL * kill + job.row.id, token.encode(), tx.now + 3600)
    tx.notifications.add(INTERRUPT)


def replay(engine: Engine, tx: JobTransaction, job: LoadedJob) -> None:
    """Give a job that has ended a new set of attempts. Its errors stay as history."""
    if job.needs_newer_release:
        return
    run_deferred_hooks(engine, tx, job)
    row, metadata, was = job.row, job.metadata, replace(job.row)
    row.attempt, row.queued_at = 0, tx.now
    row.token = row.started_at = row.finished_at = row.result = None
    metadata.progress = metadata.result_error = metadata.reason = metadata.expires_in = None
    metadata.expires_at = NEVER  # someone wants it now, so the task's `expires` no longer applies
    metadata.revivable = metadata.finished_anyway = False
    _forget_crashes(job)
    move(tx, job, State.READY)
    for feature in engine.features:
        feature.on_replay(tx, job, was)


def remove(engine: Engine, tx: JobTransaction, job: LoadedJob) -> None:
    run_deferred_hooks(engine, tx, job)
    for feature in engine.features:
        feature.on_delete(tx, job)
    tx.remove(job)

"""Storing how runs ended. Each write checks the fencing token of the run's claim."""

from collections.abc import Mapping, Sequence

from tarry._errors import FileGone
from tarry._jobs.features import breakers, file_refs, logs
from tarry._jobs.features.workflows import log, replay, storage, undo, waiting
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.job_log import LogChunk
from tarry._jobs.model.metadata import ProgressReport
from tarry._jobs.runtime.outcome import MAX_CRASHES, ROLLED_BACK, Outcome, OutcomeKind, RunKey
from tarry._jobs.runtime.outcome_log import log_if_cancelled, log_if_taken_back
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow, State, Success

Logs = Mapping[RunKey, Sequence[LogChunk]]
_Refused = tuple[LoadedJob, Outcome]

_STOPPED = Failure("Crashed", "its worker was stopped while it ran")


def finish(engine: Engine, successes: Sequence[Success]) -> list[Outcome]:
    """Store plain successes by the fast path. Return those that need `record` after all."""
    refused = {success.id for success in successes if success.attachment}
    plain = [s for s in successes if not s.attachment] if refused else successes
    refused.update(engine.core.store.finish(plain) if plain else ())
    return as_outcomes([s for s in successes if s.id in refused]) if refused else []


def as_outcomes(successes: Sequence[Success]) -> list[Outcome]:
    kind = OutcomeKind.SUCCEEDED
    return [
        Outcome(s.id, s.token, kind, result=s.result, attachment=s.attachment) for s in successes
    ]


def record(
    engine: Engine,
    outcomes: Sequence[Outcome],
    records: Sequence[str] = (),
    lines: Logs | None = None,
    progress: Mapping[RunKey, ProgressReport] | None = None,
) -> list[Outcome]:
    """Store outcomes. Return those to try again, because a user's transaction holds their job.

    Raises `RecordLocked`, and stores none, if such a transaction holds anything else they need.
    """

    def decide(tx: JobTransaction) -> tuple[list[JobRow], list[_Refused], list[Outcome]]:
        applied, refused, absent = [], [], []
        for outcome in outcomes:
            job = tx.job(outcome.id)
            if job and lines and (chunks := lines.get((outcome.id, outcome.token))):
                _append_if_ours(tx, job, outcome.token, chunks)
            if job is None:
                absent.append(outcome)
            elif job.held_by(outcome.token):
                if progress and (report := progress.get((outcome.id, outcome.token))):
                    job.metadata.progress = report
                _apply(engine, tx, job, outcome)
                applied.append(job.row)
            else:
                lifecycle.run_deferred_hooks(engine, tx, job)
                refused.append((job, outcome))
        return applied, refused, absent

    ids = [outcome.id for outcome in outcomes]
    records = [*records, *(key for outcome in outcomes for key in _workflow_records(outcome))]
    applied, refused, absent = engine.transact(
        decide, ids, records, skip_locked=True, payloads=False
    )
    for row in applied:
        log_if_cancelled(row)
    for job, outcome in refused:
        log_if_taken_back(job, outcome)
    locked = _locked(engine, {(outcome.id, outcome.token) for outcome in absent})
    return [outcome for outcome in absent if (outcome.id, outcome.token) in locked]


def _workflow_records(outcome: Outcome) -> list[str]:
    counters = [log.counter_key(outcome.id, w.number) for w in outcome.waits if w.for_children]
    return counters + [log.entry_key(write.id, write.number) for write in outcome.writes]


def _apply(engine: Engine, tx: JobTransaction, job: LoadedJob, outcome: Outcome) -> None:
    kind, failure, delay = outcome.kind, outcome.failure, outcome.delay
    cut_off = outcome.cut_off or kind in (OutcomeKind.SUSPECTED, OutcomeKind.CRASHED)
    if (
        cut_off
        and not job.metadata.reason
        and lifecycle.fail_if_cut_off(engine, tx, job, failure or _STOPPED)
    ):
        return
    if kind is OutcomeKind.TIMED_OUT:
        breakers.count_timeout(engine, tx, job)
    if outcome.crash_group:
        job.metadata.crash_suspect, job.metadata.crash_group = True, outcome.crash_group
    job.metadata.group_size = outcome.group_size or job.metadata.group_size
    if outcome.never_started:
        for feature in engine.features:
            feature.on_unstarted(tx, job)
    if outcome.attachment and not job.metadata.reason:
        for feature in engine.features:
            feature.on_attachment(tx, job, outcome.attachment)
    match kind:
        case OutcomeKind.SUCCEEDED:
            job.row.result, job.metadata.result_error = outcome.result, outcome.result_error
            try:
                file_refs.attach(tx, job, outcome.files)
            except FileGone as error:
                job.row.result = engine.core.cipher.seal(b"null")
                job.metadata.result_error = f"its result was not stored: {error}"
            if job.metadata.reason:
                job.metadata.finished_anyway = not outcome.saw_cancel
                undo.keep_result(tx, job, job.row.result)
            lifecycle.finalize(engine, tx, job, State.SUCCEEDED)
        case OutcomeKind.FAILED | OutcomeKind.TIMED_OUT | OutcomeKind.COMPLETED:
            lifecycle.add_error(tx, job, failure or ROLLED_BACK, outcome.reported)
            if outcome.uncaught:
                log.mark(tx, job).uncaught = outcome.uncaught
            if delay is None:
                lifecycle.finalize(engine, tx, job, State.FAILED)
            else:
                lifecycle.requeue(engine, tx, job, delay, count_attempt=True)
        case OutcomeKind.SKIPPED:
            job.metadata.reason = f"skipped: {failure.message if failure else ''}"
            lifecycle.finalize(engine, tx, job, State.CANCELLED)
        case OutcomeKind.SUSPENDED if outcome.restart:
            try:
                replay.restart(engine, tx, job, outcome.restart, outcome.files)
            except FileGone as error:
                lifecycle.add_error(tx, job, Failure.of(error, trace=False))
                lifecycle.finalize(engine, tx, job, State.FAILED)
        case OutcomeKind.SUSPENDED:
            for write in [] if job.metadata.reason else outcome.writes:
                storage.apply(engine, tx, write)
            waiting.suspend(engine, tx, job, outcome.waits)
        case OutcomeKind.RELEASED if outcome.breaker:
            breakers.block(engine, tx, job, outcome.breaker, delay)
        case OutcomeKind.RELEASED:
            lifecycle.requeue(engine, tx, job, delay)
        case OutcomeKind.SUSPECTED | OutcomeKind.CRASHED:
            # Crashes among other jobs count only once, so a job fails only after crashing alone.
            job.metadata.crash_suspect = True
            job.metadata.crashes += kind is OutcomeKind.CRASHED or not job.metadata.crashes
            if kind is OutcomeKind.CRASHED and failure:
                lifecycle.add_error(tx, job, failure)
            if job.metadata.crashes >= MAX_CRASHES:
                lifecycle.finalize(engine, tx, job, State.FAILED)
            else:
                lifecycle.requeue(engine, tx, job)


def record_progress(engine: Engine, reached: Mapping[RunKey, ProgressReport]) -> set[RunKey]:
    """Store reports of running jobs. Return the runs whose job another transaction holds."""

    def decide(tx: JobTransaction) -> set[RunKey]:
        for (job_id, token), progress in reached.items():
            if (job := tx.job(job_id)) and job.held_by(token):
                job.metadata.progress = progress
                tx.save(job)
        return {run for run in reached if tx.job(run[0]) is None}

    absent = engine.transact(decide, [i for i, _ in reached], skip_locked=True, payloads=False)
    return _locked(engine, absent)


def record_logs(engine: Engine, lines: Logs) -> set[RunKey]:
    """Store lines of running jobs. Return the runs whose job a user's transaction holds."""

    def decide(tx: JobTransaction) -> set[RunKey]:
        for (job_id, token), chunks in lines.items():
            if job := tx.job(job_id):
                _append_if_ours(tx, job, token, chunks)
        return {run for run in lines if tx.job(run[0]) is None}

    absent = engine.transact(decide, [i for i, _ in lines], skip_locked=True, payloads=False)
    return _locked(engine, absent)


def _locked(engine: Engine, absent: set[RunKey]) -> set[RunKey]:
    """A transaction that skips locked jobs cannot tell them from deleted ones."""
    stored = engine.core.store.get([i for i, _ in absent], payloads=False) if absent else {}
    return {run for run in absent if run[0] in stored}


def _append_if_ours(
    tx: JobTransaction, job: LoadedJob, token: str, chunks: Sequence[LogChunk]
) -> None:
    # After `complete()` the job has succeeded, while its code still runs.
    if job.row.token == token and job.row.state in (State.RUNNING, State.SUCCEEDED):
        logs.append(tx, job, token, chunks)

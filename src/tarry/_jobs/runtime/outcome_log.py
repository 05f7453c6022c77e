"""The one log line for an attempt that did not succeed.

Only the job's own process has the exception, so that process logs it. The supervisor logs the
errors that no job's process could: timeouts of sync jobs, crashes and rollbacks.
"""

import logging
from contextlib import nullcontext

from tarry._core.checks import printable
from tarry._core.logger import log
from tarry._jobs.api.run import Run
from tarry._jobs.model.control import Retry
from tarry._jobs.model.failure import Failure
from tarry._jobs.runtime.error_privacy import has_secrets, reportable_error, without_locals
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._jobs.state.transaction import LoadedJob
from tarry._stores.contract import JobRow, State

ERROR_FIELD = "error_type"  # only the records of failed attempts have this attribute
_LOGGED = (OutcomeKind.SUCCEEDED, OutcomeKind.FAILED, OutcomeKind.TIMED_OUT)


def certain_failure(run: Run, outcome: Outcome) -> Failure | None:
    """Return the attempt's error, if the job's process knows that it counts as one.

    After a cancel or a call of `complete()`, only the store knows how the job ends.
    """
    failed = outcome.kind in (OutcomeKind.FAILED, OutcomeKind.TIMED_OUT)
    return outcome.failure if failed and not (run.cancelled or run._completed) else None


def log_raised(run: Run, outcome: Outcome) -> None:
    """Log an attempt that raised, in the job's own process."""
    if (failure := certain_failure(run, outcome)) is None:
        return
    error = reportable_error(run)
    if isinstance(error, Retry) and outcome.delay is not None and not error.__context__:
        error = None  # the job asked for it, so there is nothing to debug
    fields = {"job_id": run.id, "task": run.task, "queue": run._job.queue, "attempt": run.attempt}
    with without_locals(error) if error is not None and has_secrets(run) else nullcontext():
        _log_failure(fields, failure, outcome.delay, error)
    outcome.reported = True


def log_stored_error(row: JobRow, failure: Failure, delay: float) -> None:
    """Log an error that the job's own process did not report."""
    if row.state is not State.CANCELLED:
        _log_failure(_fields(row), failure, None if row.state is State.FAILED else delay, None)


def log_if_cancelled(row: JobRow) -> None:
    if row.state is State.CANCELLED:
        log.info("%s %s was cancelled", row.task, row.id, extra=_fields(row))


def log_if_taken_back(job: LoadedJob, outcome: Outcome) -> None:
    """Correct the line about a run whose outcome was refused, because its lease had expired."""
    row = job.row
    # An outcome is also refused when it is sent again after a lost reply.
    is_stored = row.token == outcome.token and row.state is State.SUCCEEDED
    if outcome.kind in _LOGGED and job.metadata.lease_expirations and not is_stored:
        text = "%s %s was taken back from this worker, so the outcome of its run was not stored"
        log.warning(text, row.task, row.id, extra=_fields(row))


def _fields(row: JobRow) -> dict[str, object]:
    return {"job_id": row.id, "task": row.task, "queue": row.queue, "attempt": row.attempt}


def _log_failure(
    fields: dict[str, object], failure: Failure, delay: float | None, error: BaseException | None
) -> None:
    # Escaped here, because the app's own formatter would let a line break through.
    job, reason = (fields["task"], fields["job_id"]), printable(str(failure))
    extra = fields | {ERROR_FIELD: failure.type}
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    if delay is None:
        level, text, args = logging.ERROR, "%s %s failed its last attempt: %s", [*job, reason]
        extra["traceback"] = failure.traceback
    else:
        level, text, args = logging.WARNING, "%s %s will retry in %.3g s: %s", [*job, delay, reason]
    log.log(level, text, *args, exc_info=exc_info, extra=extra)

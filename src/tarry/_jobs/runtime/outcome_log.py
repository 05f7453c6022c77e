"""The log line for a run that did not succeed."""

import logging

from tarry._jobs.runtime.outcome import ROLLED_BACK, Outcome, OutcomeKind
from tarry._stores.contract import JobRow, State

log = logging.getLogger("tarry")


def log_outcome(row: JobRow, outcome: Outcome) -> None:
    fields = {"job_id": row.id, "task": row.task, "queue": row.queue, "attempt": row.attempt}
    failure = outcome.failure or (ROLLED_BACK if outcome.kind is OutcomeKind.COMPLETED else None)
    if row.state is State.CANCELLED:
        log.info("%s %s was cancelled", row.task, row.id, extra=fields)
    elif failure and row.state is State.FAILED:
        extra = fields | {"traceback": failure.traceback}
        log.error("%s %s failed for good: %s", row.task, row.id, failure, extra=extra)
    elif failure:
        wait = outcome.delay or 0
        log.warning("%s %s will retry in %.3g s: %s", row.task, row.id, wait, failure, extra=fields)

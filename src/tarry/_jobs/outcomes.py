"""How a run ended, and storing that. Each write is fenced by the token of the run's claim."""

import logging
from collections.abc import Mapping, Sequence
from enum import StrEnum

import msgspec

from tarry._errors import FileGone
from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.features import breakers, files
from tarry._jobs.notes import Failure, Reached
from tarry._stores.contract import JobRow, State, Success

log = logging.getLogger("tarry")

MAX_CRASHES = 3

RunKey = tuple[str, str]  # a job's id and its claim's token


class Kind(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # to be retried after `delay`, or with None for good
    TIMED_OUT = "timed out"  # likewise
    COMPLETED = "completed"  # returned after complete(); a failure unless that was committed
    SKIPPED = "skipped"
    RELEASED = "released"  # with no attempt used
    SUSPECTED = "suspected"  # its child died while other jobs were in it too
    CRASHED = "crashed"  # its child died while it was alone there


class Outcome(msgspec.Struct, array_like=True):
    id: str
    token: str
    kind: Kind
    failure: Failure | None = None
    delay: float | None = None
    result: bytes | None = None
    files: list[str] = []
    breaker: str | None = None  # released because this breaker refused it
    never_started: bool = False  # released after it was admitted, and before its code ran
    crash_group: int | None = None  # its shared child died, so it becomes a suspect

    @classmethod
    def unstarted(cls, job_id: str, token: str) -> "Outcome":
        return cls(job_id, token, Kind.RELEASED, never_started=True)


_ROLLED_BACK = Failure("RolledBack", "the transaction of complete() was not committed")


def finish(engine: Engine, successes: Sequence[Success]) -> list[Outcome]:
    """Store plain successes by the fast path. Return those that need `record` after all."""
    refused = set(engine.core.store.finish(successes))
    if not refused:
        return []
    return [
        Outcome(s.id, s.token, Kind.SUCCEEDED, result=s.result)
        for s in successes
        if s.id in refused
    ]


def record(
    engine: Engine, outcomes: Sequence[Outcome], expect: Sequence[str] = ()
) -> list[Outcome]:
    """Store outcomes. Return those to try again, because a caller's transaction holds their job.

    Raises `RecordLocked`, and stores none, if such a transaction holds anything else they need.
    """

    def decide(change: Change) -> tuple[list[tuple[JobRow, Outcome]], list[Outcome]]:
        applied, absent = [], []
        for outcome in outcomes:
            job = change.job(outcome.id)
            if job is None:
                absent.append(outcome)
            elif job.held_by(outcome.token):
                _apply(engine, change, job, outcome)
                applied.append((job.row, outcome))
            else:
                lifecycle.settle(engine, change, job)
        return applied, absent

    applied, absent = engine.change(decide, [o.id for o in outcomes], expect, skip_locked=True)
    for row, outcome in applied:
        _log(row, outcome)
    stored = engine.core.store.get([outcome.id for outcome in absent]) if absent else {}
    return [outcome for outcome in absent if outcome.id in stored]


def _apply(engine: Engine, change: Change, job: Entry, outcome: Outcome) -> None:
    kind, failure, delay = outcome.kind, outcome.failure, outcome.delay
    if kind is Kind.SUCCEEDED:
        try:
            files.attach(change, job, outcome.files)
        except FileGone as error:
            kind, failure = Kind.FAILED, Failure.of(error, trace=False)
    if kind is Kind.TIMED_OUT:
        breakers.count_timeout(engine, change, job)
    if outcome.crash_group:
        job.notes.suspect, job.notes.crash_group = True, outcome.crash_group
    if outcome.never_started:
        for feature in engine.features:
            feature.never_started(change, job)
    match kind:
        case Kind.SUCCEEDED:
            job.row.result = outcome.result
            lifecycle.end(engine, change, job, State.SUCCEEDED)
        case Kind.FAILED | Kind.TIMED_OUT | Kind.COMPLETED:
            lifecycle.note_error(change, job, failure or _ROLLED_BACK)
            if delay is None:
                lifecycle.end(engine, change, job, State.FAILED)
            else:
                lifecycle.put_back(engine, change, job, delay, refund=False)
        case Kind.SKIPPED:
            job.notes.reason = f"skipped: {failure.message if failure else ''}"
            lifecycle.end(engine, change, job, State.CANCELLED)
        case Kind.RELEASED if outcome.breaker:
            breakers.hold(engine, change, job, outcome.breaker, delay)
        case Kind.RELEASED:
            lifecycle.put_back(engine, change, job, delay)
        case Kind.SUSPECTED | Kind.CRASHED:
            # The shared crash counts for all who were there, but only one alone can be failed.
            job.notes.suspect = True
            job.notes.crashes += kind is Kind.CRASHED or not job.notes.crashes
            if kind is Kind.CRASHED and failure:
                lifecycle.note_error(change, job, failure)
            if job.notes.crashes >= MAX_CRASHES:
                lifecycle.end(engine, change, job, State.FAILED)
            else:
                lifecycle.put_back(engine, change, job)


def _log(row: JobRow, outcome: Outcome) -> None:
    fields = {"job_id": row.id, "task": row.task, "queue": row.queue, "attempt": row.attempt}
    failure = outcome.failure or (_ROLLED_BACK if outcome.kind is Kind.COMPLETED else None)
    if row.state is State.CANCELLED:
        log.info("%s %s was cancelled", row.task, row.id, extra=fields)
    elif failure and row.state is State.FAILED:
        extra = fields | {"traceback": failure.traceback}
        log.error("%s %s failed for good: %s", row.task, row.id, failure, extra=extra)
    elif failure:
        wait = outcome.delay or 0
        log.warning("%s %s will retry in %.3g s: %s", row.task, row.id, wait, failure, extra=fields)


def record_progress(engine: Engine, reached: Mapping[RunKey, Reached]) -> None:
    def decide(change: Change) -> None:
        for (job_id, token), progress in reached.items():
            if (job := change.job(job_id)) and job.held_by(token):
                job.notes.progress = progress
                change.save(job)

    engine.change(decide, [job_id for job_id, _ in reached], skip_locked=True)

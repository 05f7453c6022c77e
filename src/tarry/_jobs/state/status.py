"""A job as users see it at one moment."""

import contextlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from tarry._core.checks import moment
from tarry._errors import DecryptionFailed, JobNotFound, TarryError
from tarry._jobs.model import payload
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.policy import ALL_ARGUMENTS
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.lifecycle import worker_of
from tarry._stores.contract import FINAL, JobRow, State


@dataclass(frozen=True, slots=True)
class Progress:
    done: float
    total: float | None
    message: str

    @property
    def fraction(self) -> float | None:
        """From 0 to 1, or None without a total."""
        return min(self.done / self.total, 1.0) if self.total else None


@dataclass(frozen=True, slots=True)
class JobError:
    attempt: int
    type: str
    message: str
    traceback: str
    at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStatus:
    id: str
    task: str
    queue: str
    state: State
    attempt: int
    progress: Progress | None
    result: Any
    errors: list[JobError]
    owner: str | None
    enqueued_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    priority: int
    run_at: datetime | None  # while scheduled
    worker: str | None  # of the latest attempt
    reason: str | None  # what it waits for, or why it is cancelled

    @property
    def ended(self) -> bool:
        return self.state in FINAL


def not_found(job_id: str) -> JobNotFound:
    return JobNotFound(f"no job has the id {job_id[:80]!r}; it may have been pruned")


def read_row(engine: Engine, job_id: str) -> JobRow:
    row = engine.core.store.get([job_id]).get(job_id)
    if row is None:
        raise not_found(job_id)
    return row


def status_of(engine: Engine, row: JobRow) -> JobStatus:
    metadata = JobMetadata.load(row.metadata)
    try:
        result = result_of(engine, row)
    except TarryError:  # a listing must not fail for one job; Job.result() says what is wrong
        result = None
    return JobStatus(
        id=row.id,
        task=row.task,
        queue=row.queue,
        state=row.state,
        attempt=row.attempt,
        progress=Progress(*metadata.progress) if metadata.progress else None,
        result=result,
        errors=[
            JobError(e.attempt, e.type, e.message, e.traceback, moment(e.at))
            for e in metadata.errors
        ],
        owner=row.owner,
        enqueued_at=moment(row.enqueued_at),
        started_at=moment(row.started_at) if row.started_at else None,
        finished_at=moment(row.finished_at) if row.finished_at else None,
        priority=row.priority,
        run_at=moment(row.run_at) if row.state is State.SCHEDULED else None,
        worker=worker_of(row.token) if row.token else None,
        reason=_waits_for(engine, row.wait_queue) if row.wait_queue else metadata.reason,
    )


def _waits_for(engine: Engine, wait_queue: str) -> str:
    kind = wait_queue.partition("/")[0]
    reasons = (f.wait_reasons[kind] for f in engine.features if kind in f.wait_reasons)
    return f"waiting for {next(reasons, wait_queue)}"


def plain_status(engine: Engine, row: JobRow) -> dict[str, Any]:
    """The status, ready to encode as JSON, with the result in its stored form."""
    data: dict[str, Any] = msgspec.to_builtins(status_of(engine, replace(row, result=None)))
    with contextlib.suppress(DecryptionFailed):
        data["result"] = row.result and msgspec.Raw(engine.core.cipher.open(row.result))
    return data


def visible_arguments(engine: Engine, row: JobRow) -> dict[str, msgspec.Raw | None]:
    """The stored arguments, as an operator may see them. Those that the task hides are None."""
    task = engine.tasks.get(row.task)
    hidden = {*JobMetadata.load(row.metadata).hidden, *(task.policy.hidden if task else ())}
    args = payload.unpack(engine.core, row.payload).args
    return {
        name: None if hidden & {name, ALL_ARGUMENTS} else value
        for name, value in msgspec.json.decode(args, type=dict[str, msgspec.Raw]).items()
    }


def result_of(engine: Engine, row: JobRow) -> Any:
    """Of the annotated type if this process knows the task, else as plain JSON."""
    if row.result is None:
        return None
    data = engine.core.cipher.open(row.result)
    task = engine.tasks.get(row.task)
    if task is None or data == b"null":
        return msgspec.json.decode(data)
    return task.signature.result.decode(data, task.result_label)

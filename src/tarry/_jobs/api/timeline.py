"""A job's steps as users and operators see them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import msgspec

from tarry._codec import without_mark
from tarry._core.checks import moment
from tarry._errors import TarryError
from tarry._jobs.api.privacy import hides_values
from tarry._jobs.features.workflows import log
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.steps import StepEntry, StepKind
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import JobError
from tarry._stores.contract import FINAL, JobRow, State

_Decode = Callable[[bytes, str | None], Any]  # takes stored bytes, and the task that returned them


@dataclass(frozen=True, slots=True, kw_only=True)
class StepStatus:
    """One step of a job, as `Job.steps` read it.

    Attributes:
        name: Its name when it was stored. A repeated `receive` has "#2" and so on after it.
        kind: The method that made it: "step", "sleep", "receive", "call" or "gather".
        state: Running, waiting, succeeded or failed. Cancelled, if the job no longer waits for it.
        value: Its value, once it has succeeded. It is read without the step's annotation, so a
            dataclass may be a dict. None if it cannot be read, or is over 1 MiB.
        error: Why its latest attempt failed.
        started_at: When it began. None for a step that the first release stored.
        finished_at: When it succeeded or failed.
        job_ids: Its children, in the order of the calls.
        until: The end of its sleep, its timeout or its backoff.
        signals: The names of the signals that it waits for, or the name of the one that it took.
        undo_task: The name of the task that undoes it.
        undo_job_id: The job that undoes it, once that has been enqueued.
        undo_state: The state of that job.
    """

    name: str
    kind: StepKind
    state: State
    value: Any
    error: JobError | None
    started_at: datetime | None
    finished_at: datetime | None
    job_ids: list[str]
    until: datetime | None
    signals: list[str]
    undo_task: str | None
    undo_job_id: str | None
    undo_state: State | None


def steps_of(engine: Engine, row: JobRow) -> list[StepStatus]:
    def decode(stored: bytes, task_name: str | None) -> Any:
        task, data = engine.tasks.get(task_name or ""), engine.core.cipher.open(stored)
        codec = task.signature.result if task else engine.core.codec.value(Any)
        return None if data == b"null" else codec.decode(data, "the value")

    return _statuses(engine, row, decode)


def visible_steps(engine: Engine, row: JobRow) -> list[StepStatus]:
    """The steps as an operator may see them, with each value as JSON."""

    def decode(stored: bytes, _: str | None) -> msgspec.Raw:
        return msgspec.Raw(without_mark(engine.core.cipher.open(stored)))

    steps = _statuses(engine, row, decode)
    return (
        [replace(step, value=None) for step in steps]
        if steps and hides_values(engine, row)
        else steps
    )


def _statuses(engine: Engine, row: JobRow, decode: _Decode) -> list[StepStatus]:
    store, own = engine.core.store, JobMetadata.load(row.metadata).of(WorkflowMetadata)
    entries = log.read(store, row)
    pending = [e.undo.job.id for e in entries.values() if e.undo and e.undo.state is State.READY]
    undo_jobs = store.get(pending, payloads=False) if pending else {}
    awaited = {wait.number for wait in own.waits}
    statuses = []
    for number, entry in entries.items():
        state, undo, error = entry.state, entry.undo, entry.error
        is_left = row.state in FINAL or (awaited and number not in awaited)
        if state is State.RUNNING and (row.state is not State.RUNNING or is_left):
            # It was cut off, by a timeout, a crash or a cancel.
            state = State.FAILED if row.state is not State.CANCELLED else State.CANCELLED
        elif state is State.WAITING and is_left:
            state = State.CANCELLED
        undo_job = undo_jobs.get(undo.job.id) if undo else None
        failed_at = moment(error.at or entry.finished_at or entry.started_at) if error else None
        statuses.append(
            StepStatus(
                name=entry.name,
                kind=entry.kind,
                state=state,
                value=_value(entry, decode),
                error=JobError(
                    error.attempt or 1, error.type, error.message, error.traceback, failed_at
                )
                if error and failed_at
                else None,
                started_at=_time(entry.started_at),
                finished_at=_time(entry.finished_at) if entry.state in FINAL else None,
                job_ids=entry.children.ids() if entry.children else [],
                until=_time(entry.until),
                signals=entry.signals,
                undo_task=undo.job.task if undo else None,
                undo_job_id=(undo.job.id or None) if undo else None,
                undo_state=undo_job.state if undo_job else undo.state if undo else None,
            )
        )
    return statuses


def _time(timestamp: float | None) -> datetime | None:
    return moment(timestamp) if timestamp else None


def _value(entry: StepEntry, decode: _Decode) -> Any:
    with contextlib.suppress(TarryError):  # one value must not hide the other steps
        if entry.results is not None:
            found = [r.result and decode(r.result, r.task) for r in entry.results]
            return found if entry.kind == "gather" else found[0]
        if entry.value is not None:
            return decode(entry.value, None)
    return None

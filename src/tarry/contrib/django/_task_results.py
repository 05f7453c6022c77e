"""From a stored job to Django's `TaskResult`."""

import builtins
import re
from contextvars import ContextVar
from datetime import datetime
from typing import Any

import msgspec
from django.conf import settings
from django.utils import timezone

from tarry._app import App
from tarry._codec import without_mark
from tarry._jobs.model import payload
from tarry._jobs.state.status import JobError, JobStatus, status_of
from tarry._stores.contract import JobRow, State
from tarry.contrib.django._django_internals import copy_task, update_result
from tarry.contrib.django._tasks_api import base

# The parts of `task.using()` that a job has no column for: "backend" and "run_after". They are
# stored as a carried value, because older releases ignore a carried value that they don't know.
TASK_OVERRIDES: ContextVar[dict[str, str]] = ContextVar("django.task")

_STATUSES = {
    State.RUNNING: base.TaskResultStatus.RUNNING,
    State.SUCCEEDED: base.TaskResultStatus.SUCCESSFUL,
    State.FAILED: base.TaskResultStatus.FAILED,
    State.CANCELLED: base.TaskResultStatus.FAILED,
}


def task_result(app: App, row: JobRow, task: Any) -> Any:
    status, stored = status_of(app._engine, row), payload.unpack(app._core, row.payload)
    call = msgspec.json.decode(without_mark(bytes(stored.args)))
    overrides = msgspec.json.decode((stored.context or {}).get(TASK_OVERRIDES.name, b"{}"))
    run_after = overrides.get("run_after")
    task = copy_task(
        task,
        backend=overrides.get("backend", task.backend),
        queue_name=row.queue,
        priority=row.priority,
        run_after=datetime.fromisoformat(run_after) if run_after else None,
    )
    # Django wants the start of the first attempt. That isn't stored, so its end is the nearest.
    first_attempt = min(
        filter(None, [status.started_at, *(error.at for error in status.errors)]), default=None
    )
    result = base.TaskResult(
        task=task,
        id=row.id,
        status=_STATUSES.get(row.state, base.TaskResultStatus.READY),
        enqueued_at=_django_time(status.enqueued_at),
        started_at=_django_time(first_attempt),
        finished_at=_django_time(status.finished_at),
        last_attempted_at=_django_time(status.started_at),
        args=call["args"],
        kwargs=call["kwargs"],
        backend=task.backend,
        errors=_errors(status),
        # Django counts attempts by this list. Only the latest worker is stored.
        worker_ids=[status.worker or ""] * status.attempt,
    )
    update_result(result, return_value=status.result)
    return result


def _django_time(moment: datetime | None) -> datetime | None:
    return moment if settings.USE_TZ or moment is None else timezone.make_naive(moment)


def _errors(status: JobStatus) -> list[Any]:
    errors = [(_class_path(e), e.traceback or f"{e.type}: {e.message}") for e in status.errors]
    if status.state is State.CANCELLED:
        errors.append(("tarry.JobCancelled", f"JobCancelled: {status.reason}"))
    return [base.TaskError(exception_class_path=path, traceback=text) for path, text in errors]


def _class_path(error: JobError) -> str:
    """Find the error's module in its traceback. An error with none, such as a crash, is tarry's."""
    line = rf"^(?:  \| )?((?:[\w.<>]+\.)?{re.escape(error.type)})(?::|$)"
    name: str = [error.type, *re.findall(line, error.traceback, re.MULTILINE)][-1]
    if "." in name:
        return name
    return f"builtins.{name}" if hasattr(builtins, name) else "tarry.JobFailed"

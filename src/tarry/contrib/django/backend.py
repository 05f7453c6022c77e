"""A backend for Django's tasks API: django.tasks, or before Django 6.0 the django-tasks package."""

import builtins
import inspect
import json
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import django
import msgspec
from asgiref.sync import sync_to_async
from django.conf import settings
from django.utils import timezone

from tarry._errors import JobNotFound
from tarry._jobs import payload
from tarry._jobs.notes import Failure
from tarry._jobs.run import current
from tarry._jobs.signals import Snooze
from tarry._jobs.status import JobError, JobStatus, status_of
from tarry._jobs.task import Task
from tarry._stores.contract import State
from tarry.contrib.django._setup import project_app

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import base, exceptions, signals
    from django.tasks.backends.base import BaseTaskBackend
    from django.utils.json import normalize_json
else:
    from django_tasks import base, exceptions, signals
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.utils import normalize_json

__all__ = ["TarryBackend"]

_STATUSES = {
    State.RUNNING: base.TaskResultStatus.RUNNING,
    State.SUCCEEDED: base.TaskResultStatus.SUCCESSFUL,
    State.FAILED: base.TaskResultStatus.FAILED,
    State.CANCELLED: base.TaskResultStatus.FAILED,
}

# Django's task and ours, by name. Not on the backend, of which Django makes one for each thread.
_declared: dict[str, tuple[Any, Task[..., Any]]] = {}
_declaring = threading.Lock()


class TarryBackend(BaseTaskBackend):
    """Runs Django's tasks as jobs of the project's app. OPTIONS are tarry's task options."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Django calls this as each task is defined, which is how a worker comes to know it."""
        super().validate_task(task)
        name, app = task.module_path, project_app()
        with _declaring:
            if name not in _declared or _declared[name][0].func is not task.func:
                if _declared.pop(name, None):  # its module was reloaded
                    del app._engine.tasks[name]
                options = {key.lower(): value for key, value in self.options.items()}
                options.setdefault("attempts", 1)  # as on Django's other backends
                _declared[name] = task, app.task(self._runner(task), name=name, **options)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """Store a job. Inside `atomic()` on the store's database, it joins the transaction."""
        self.validate_task(task)
        args, kwargs, at = _plain(args), _plain(kwargs), task.run_after
        if at and timezone.is_naive(at):
            at = timezone.make_aware(at)
        ours = _declared[task.module_path][1]
        placed = ours.using(queue=task.queue_name, priority=int(task.priority), at=at)
        result = base.TaskResult(
            task=task, id=placed.enqueue(args, kwargs).id, status=base.TaskResultStatus.READY,
            enqueued_at=timezone.now(), started_at=None, finished_at=None, last_attempted_at=None,
            args=args, kwargs=kwargs, backend=self.alias, errors=[], worker_ids=[],
        )  # fmt: skip
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """The job as Django's `TaskResult`. Raises `TaskResultDoesNotExist`."""
        app = project_app()
        try:
            row = app.job(result_id)._row()
        except JobNotFound:
            raise exceptions.TaskResultDoesNotExist(result_id) from None
        if row.task not in _declared:
            raise exceptions.TaskResultDoesNotExist(result_id)
        status = status_of(app._engine, row)
        call = msgspec.json.decode(payload.unpack(app._core, row.payload).args)
        task = replace(
            _declared[row.task][0], backend=self.alias, queue_name=row.queue, priority=row.priority
        )
        result = base.TaskResult(
            task=task,
            id=row.id,
            status=_STATUSES.get(row.state, base.TaskResultStatus.READY),
            enqueued_at=_local(status.enqueued_at),
            started_at=_local(status.started_at),
            finished_at=_local(status.finished_at),
            last_attempted_at=_local(status.started_at),
            args=call["args"],
            kwargs=call["kwargs"],
            backend=self.alias,
            errors=_errors(status),
            # Django counts attempts by this list, and only the latest worker is on record.
            worker_ids=[status.worker or ""] * status.attempt,
        )
        object.__setattr__(result, "_return_value", status.result)
        return result

    def _runner(self, task: Any) -> Callable[..., Any]:
        def run(args: list[Any], kwargs: dict[str, Any]) -> Any:
            result, context = self._start(task)
            try:
                value = _plain(task.func(*context, *args, **kwargs))
            except Exception as error:
                self._finish(result, None, error)
                raise
            return self._finish(result, value, None)

        async def arun(args: list[Any], kwargs: dict[str, Any]) -> Any:
            result, context = await sync_to_async(self._start)(task)
            try:
                value = _plain(await task.func(*context, *args, **kwargs))
            except Exception as error:
                await sync_to_async(self._finish)(result, None, error)
                raise
            return await sync_to_async(self._finish)(result, value, None)

        runner = arun if inspect.iscoroutinefunction(task.func) else run
        runner.__name__ = task.name  # for error messages
        return runner

    def _start(self, task: Any) -> tuple[Any, list[Any]]:
        result = self.get_result(current().id)
        signals.task_started.send(type(self), task_result=result)
        return result, [base.TaskContext(task_result=result)] if task.takes_context else []

    def _finish(self, result: Any, value: Any, error: Exception | None) -> Any:
        if isinstance(error, Snooze):
            return None
        if error:
            path = f"{type(error).__module__}.{type(error).__qualname__}"
            trace = Failure.of(error).traceback
            result.errors.append(base.TaskError(exception_class_path=path, traceback=trace))
        status = _STATUSES[State.FAILED if error else State.SUCCEEDED]
        ending = {"status": status, "finished_at": timezone.now(), "_return_value": value}
        for name, item in ending.items():
            object.__setattr__(result, name, item)
        # The work is done, so a receiver's fault must not make it count as failed.
        signals.task_finished.send_robust(type(self), task_result=result)
        return value


def _plain(value: Any) -> Any:
    """What Django promises its tasks: the value after a round trip through JSON."""
    return json.loads(json.dumps(normalize_json(value)))


def _local(moment: datetime | None) -> datetime | None:
    return moment if settings.USE_TZ or moment is None else timezone.make_naive(moment)


def _errors(status: JobStatus) -> list[Any]:
    errors = [(_class_path(e), e.traceback or f"{e.type}: {e.message}") for e in status.errors]
    if status.state is State.CANCELLED:
        errors.append(("tarry.JobCancelled", f"JobCancelled: {status.reason}"))
    return [base.TaskError(exception_class_path=path, traceback=text) for path, text in errors]


def _class_path(error: JobError) -> str:
    """Only the traceback has the module. An error without one, such as a crash, is tarry's."""
    line = rf"^(?:  \| )?((?:[\w.<>]+\.)?{re.escape(error.type)})(?::|$)"
    name: str = [error.type, *re.findall(line, error.traceback, re.MULTILINE)][-1]
    if "." in name:
        return name
    return f"builtins.{name}" if hasattr(builtins, name) else "tarry.JobFailed"

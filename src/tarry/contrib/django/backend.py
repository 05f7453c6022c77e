"""A backend for Django's tasks API: django.tasks, or before Django 6.0 the django-tasks package."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async
from django.utils import timezone

from tarry._core import callables
from tarry._core.carried import UNSET
from tarry._errors import InvalidArgument, JobNotFound
from tarry._jobs.api.enqueue import enqueue
from tarry._jobs.api.run import current
from tarry._jobs.api.task import Task
from tarry._jobs.model.control import Snooze
from tarry._jobs.model.failure import Failure
from tarry.contrib.django._connections import read_job, remember_uncommitted
from tarry.contrib.django._django_internals import update_result
from tarry.contrib.django._setup import project_app
from tarry.contrib.django._task_results import TASK_OVERRIDES, task_result
from tarry.contrib.django._tasks_api import (
    BaseTaskBackend,
    base,
    exceptions,
    signals,
    task_backends,
    through_json,
)

__all__ = ["TarryBackend"]


class _RegisteredTask(NamedTuple):
    django_task: Any  # as it was defined, before any using()
    options: dict[str, Any]
    tarry_task: Task[..., Any]


# By the name of the tarry task. This is global, because Django makes a backend for each thread.
_registered: dict[str, _RegisteredTask] = {}
_registering = threading.Lock()
# Set only while a call is prepared, so that a job doesn't pass its overrides on to other jobs.
_overrides_to_store: ContextVar[dict[str, str]] = ContextVar("tarry_django_overrides")


class TarryBackend(BaseTaskBackend):
    """Runs Django's tasks as jobs of the project's app.

    `OPTIONS` are tarry's task options. They apply to every task that is enqueued on this backend.
    `attempts` is 1 by default, as on Django's own backends.

    Example:
        TASKS = {
            "default": {
                "BACKEND": "tarry.contrib.django.backend.TarryBackend",
                "OPTIONS": {"attempts": 3, "timeout": 600},
            }
        }
    """

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Check a Django task, and register it so that workers can run it.

        Django calls this whenever a task is defined or copied.

        Args:
            task: The Django task.

        Raises:
            InvalidTask: Django's own checks failed. In django-tasks it is `InvalidTaskError`.
            InvalidArgument: `OPTIONS` has something that is not a valid task option.
        """
        super().validate_task(task)
        backends = task_backends.all()  # outside the lock, because it may import modules
        with _registering:
            known = _registered.get(task.module_path)
            if known and known.django_task.func is task.func:
                self._register(known.django_task)
                return
            # The task is new, or its module was reloaded. A producer may enqueue it on any backend.
            self._register(task)
            for backend in backends:
                if isinstance(backend, TarryBackend) and backend.alias != self.alias:
                    backend._register(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """Store a job. Inside `atomic()` on the store's database, the job joins that transaction.

        Args:
            task: The Django task.
            args: Its positional arguments, which must be JSON values.
            kwargs: Its keyword arguments, which must be JSON values.

        Returns:
            Django's `TaskResult`.

        Raises:
            TypeError: An argument is not a JSON value.
            StoreUnavailable: The store did not answer in time.
        """
        self.validate_task(task)
        args, kwargs, at = through_json(args), through_json(kwargs), task.run_after
        defined = _registered[task.module_path].django_task
        overrides = {"backend": self.alias} if self.alias != defined.backend else {}
        if at:
            overrides["run_after"] = at.isoformat()
            at = timezone.make_aware(at) if timezone.is_naive(at) else at
        tarry_task = _registered[self._name_for(defined)].tarry_task
        tarry_task = tarry_task.using(queue=task.queue_name, priority=int(task.priority), at=at)
        token = _overrides_to_store.set(overrides)
        try:
            call = tarry_task.prepare(args, kwargs)
        finally:
            _overrides_to_store.reset(token)
        job = enqueue(call)
        if job.duplicate:
            return self.get_result(job.id)
        remember_uncommitted(project_app(), job.id)
        result = base.TaskResult(
            task=task, id=job.id, status=base.TaskResultStatus.READY,
            enqueued_at=timezone.now(), started_at=None, finished_at=None, last_attempted_at=None,
            args=args, kwargs=kwargs, backend=self.alias, errors=[], worker_ids=[],
        )  # fmt: skip
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """Read a job as Django's `TaskResult`. A transaction can read the jobs that it enqueued.

        Args:
            result_id: The `id` of the result that `enqueue` returned.

        Raises:
            TaskResultDoesNotExist: No job of a Django task has this id. It may have been pruned.
            StoreUnavailable: The store did not answer in time.
        """
        app = project_app()
        try:
            row = read_job(app, str(result_id))
        except (JobNotFound, InvalidArgument):
            raise exceptions.TaskResultDoesNotExist(result_id) from None
        if row.task not in _registered:
            raise exceptions.TaskResultDoesNotExist(result_id)
        return task_result(app, row, _registered[row.task].django_task)

    def _task_options(self) -> dict[str, Any]:
        return {"attempts": 1} | {key.lower(): value for key, value in self.options.items()}

    def _name_for(self, task: Any) -> str:
        """Options belong to a tarry task. So a backend with other options needs its own task."""
        name: str = task.module_path
        if self.alias == task.backend or self._task_options() == _registered[name].options:
            return name
        return f"{name}@{self.alias}"

    def _register(self, task: Any) -> None:
        name, options, app = self._name_for(task), self._task_options(), project_app()
        if known := _registered.get(name):
            if known.django_task.func is task.func and known.options == options:
                return
            del _registered[name], app._engine.tasks[name]
        if TASK_OVERRIDES.name not in app._core.carried.variables:
            app._core.carried.add(
                TASK_OVERRIDES,
                dict[str, str],
                False,
                lambda *_: _overrides_to_store.get({}) or UNSET,
            )
        tarry_task = app.task(self._runner(task), name=name, **options)
        _registered[name] = _RegisteredTask(task, options, tarry_task)

    def _runner(self, task: Any) -> Callable[..., Any]:
        def run(args: list[Any], kwargs: dict[str, Any]) -> Any:
            result, context = self._start(task)
            try:
                value = through_json(task.func(*context, *args, **kwargs))
            except BaseException as error:
                self._finish(result, None, error)
                raise
            self._finish(result, value, None)
            return value

        async def arun(args: list[Any], kwargs: dict[str, Any]) -> Any:
            result, context = await sync_to_async(self._start)(task)
            try:
                value = through_json(await task.func(*context, *args, **kwargs))
            except BaseException as error:
                await sync_to_async(self._finish)(result, None, error)
                raise
            await sync_to_async(self._finish)(result, value, None)
            return value

        runner = arun if callables.is_async(task.func) else run
        runner.__name__ = task.name  # for error messages
        return runner

    def _start(self, task: Any) -> tuple[Any, list[Any]]:
        result = self.get_result(current().id)
        signals.task_started.send(type(self), task_result=result)
        return result, [base.TaskContext(task_result=result)] if task.takes_context else []

    def _finish(self, result: Any, value: Any, error: BaseException | None) -> None:
        interrupted = isinstance(error, asyncio.CancelledError) and current().cancelled
        steps = current()._steps
        suspended = steps and steps.suspension.is_suspension(error)
        if interrupted or suspended or isinstance(error, Snooze | KeyboardInterrupt):
            return  # the task has neither succeeded nor failed
        status = base.TaskResultStatus.SUCCESSFUL
        if error is not None:
            status, trace = base.TaskResultStatus.FAILED, Failure.of(error).traceback
            path = f"{type(error).__module__}.{type(error).__qualname__}"
            result.errors.append(base.TaskError(exception_class_path=path, traceback=trace))
        update_result(result, return_value=value, status=status, finished_at=timezone.now())
        # The work is done, so an error in a receiver must not fail the job.
        signals.task_finished.send_robust(type(self), task_result=result)

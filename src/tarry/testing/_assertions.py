"""Checking what was enqueued."""

import inspect
from typing import Any

from tarry._jobs.api.task import Task
from tarry._jobs.model import payload
from tarry._jobs.state.queues import find_pages
from tarry._stores.contract import JobFilter


def enqueued(task: Task[..., Any]) -> list[dict[str, Any]]:
    """The arguments of the task's stored jobs, by name and with defaults, oldest job first."""
    core, definition = task._engine.core, task._definition
    pages = find_pages(task._engine, JobFilter(task=task.name))
    ids = [row.id for page in pages for row in page]
    calls = []
    for _, row in sorted(core.store.get(ids).items()):
        args, kwargs = definition.signature.decode(payload.unpack(core, row.payload).args)
        bound = inspect.signature(definition.function).bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append({name: bound.arguments[name] for name in definition.signature.names})
    return calls


def _matching(task: Task[..., Any], args: Any, kwargs: Any) -> tuple[list[Any], list[Any]]:
    wanted = inspect.signature(task._definition.function).bind_partial(*args, **kwargs).arguments
    calls = enqueued(task)
    return calls, [call for call in calls if all(call[n] == v for n, v in wanted.items())]


def assert_enqueued(task: Task[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Fail unless the task has a job with these arguments. Those left out match anything."""
    __tracebackhide__ = True
    calls, matches = _matching(task, args, kwargs)
    if not matches:
        raise AssertionError(f"no job of {task.name} has these arguments; its jobs have {calls}")


def assert_not_enqueued(task: Task[..., Any], /, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    if matches := _matching(task, args, kwargs)[1]:
        raise AssertionError(f"{task.name} was enqueued with {matches}")

"""Checking what was enqueued."""

import inspect
from typing import Any

from tarry._jobs.api.task import Task
from tarry._jobs.model import payload
from tarry._jobs.state.queues import find_pages
from tarry._stores.contract import JobFilter


def enqueued(task: Task[..., Any]) -> list[dict[str, Any]]:
    """Return the arguments of the task's stored jobs, in any state, oldest job first.

    Each job gives one dict, by parameter name and with the defaults filled in.

    Example:
        remind.enqueue(7)
        assert enqueued(remind) == [{"booking": 7}]
    """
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
    """Check that the task has a stored job, in any state, with these arguments.

    Args:
        task: The task.
        *args: Arguments as in a call of the task. Those that are left out match anything.
        **kwargs: The same, by name.

    Raises:
        AssertionError: No job matches. The message lists the arguments of the task's jobs.

    Example:
        assert_enqueued(remind, booking=7)
    """
    __tracebackhide__ = True
    calls, matches = _matching(task, args, kwargs)
    if not matches:
        raise AssertionError(f"no job of {task.name} has these arguments; its jobs have {calls}")


def assert_not_enqueued(task: Task[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Check that no stored job of the task matches. It takes the arguments of `assert_enqueued`.

    Raises:
        AssertionError: A job matches. With only the task given, any job of it does.
    """
    __tracebackhide__ = True
    if matches := _matching(task, args, kwargs)[1]:
        raise AssertionError(f"{task.name} was enqueued with {matches}")

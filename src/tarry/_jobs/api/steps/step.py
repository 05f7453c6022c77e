"""A step's name and options."""

import inspect
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from tarry._core import checks
from tarry._errors import InvalidArgument
from tarry._guards.rules import Backoff, waits
from tarry._jobs.api.call import Call
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.policy import listed


class TaskOfOneArgument(Protocol):
    """A `Task` that can be given a step's value."""

    _definition: Definition
    _settings: CallSettings

    def prepare(self, value: Any, /) -> Call[Any]:
        """Return the call that undoes a step with this value."""


@dataclass(frozen=True)
class Step:
    """A step's name with options. Give it to `Run.step` or `Run.call` in place of the name.

    `Run.sleep`, `Run.receive` and `Run.gather` take one too, but only with `aliases`.

    Args:
        name: The step's name, which must be unique within the job.
        undo: A task that takes the step's value. If the step has finished, it runs when the job
            fails for the last time, is cancelled or expires.
        aliases: The step's earlier names. Jobs that stored it under one of them skip it.
        attempts: How often the step is tried. Its failures then use none of the job's attempts,
            and its last error fails the job unless your code catches it.
        backoff: The wait between those attempts, in the forms of a task's `backoff`. The default
            is the task's. The job is suspended meanwhile.

    Raises:
        InvalidArgument: An option is wrong, or `undo` cannot be called with one argument.

    Example:
        charge = run.step(tarry.Step("charge", undo=refund, attempts=5), payments.charge, order)
    """

    name: str
    _: KW_ONLY
    undo: TaskOfOneArgument | None = None
    aliases: Sequence[str] = ()
    attempts: int | None = None
    backoff: Backoff | None = None

    def __post_init__(self) -> None:
        aliases = tuple(checks.name(alias, "a step's alias") for alias in listed(self.aliases))
        object.__setattr__(self, "name", checks.name(self.name, "a step's name"))
        object.__setattr__(self, "aliases", aliases)
        if self.attempts is not None:
            checks.whole(self.attempts, "attempts", 1)
        if self.backoff is not None:
            waits(self.backoff)
            if self.attempts is None:
                raise InvalidArgument(f"step {self.name!r} has a backoff, so it needs attempts too")
        if self.undo is not None:
            object.__setattr__(self, "undo", _checked_undo(self.name, self.undo))


def _checked_undo(step: str, given: object) -> TaskOfOneArgument:
    task: Any = getattr(getattr(given, "prepare", None), "__self__", None)  # also under a decorator
    if not hasattr(task, "_definition"):
        raise InvalidArgument(f"step {step!r}: undo must be a task from @app.task, got {given!r}")
    if task._settings.key or task._settings.after or task._settings.connection is not None:
        raise InvalidArgument(f"step {step!r}: an undo takes no key, after or connection")
    try:
        next(iter(task._definition.signature.names))  # a dependency is not among them
        inspect.signature(task._definition.function).bind(None)
    except (TypeError, StopIteration):
        raise InvalidArgument(
            f"step {step!r}: its undo {task.name} must take one argument, the step's value"
        ) from None
    return task  # type: ignore[no-any-return]


def as_step(given: str | Step) -> Step:
    return given if isinstance(given, Step) else Step(given)


def without_options(given: str | Step, method: str) -> Step:
    step = as_step(given)
    if step.undo or step.attempts:
        raise InvalidArgument(f"step {step.name!r}: {method}() takes no undo and no attempts")
    return step

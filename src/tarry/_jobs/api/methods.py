"""Tasks that are declared in a class body: static, class and instance methods."""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import FrameType, MethodType
from typing import Any, Self

from tarry._core import callables
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.api.call import Call
from tarry._jobs.api.task import AsyncTask, SyncTask, Task
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.injection import with_dependencies
from tarry._jobs.state.engine import Engine


def declare(engine: Engine, target: Any, options: Mapping[str, Any]) -> Task[..., Any]:
    """Register a function or a method, and return its task."""
    kind = type(target)
    function = target.__func__ if kind in (staticmethod, classmethod) else target
    body = None if kind is staticmethod else _class_body(function)
    first = None if body is None else _first_parameter(function)
    if body is not None and first and (kind is classmethod or _takes_class(first)):
        # The class does not exist yet. The task gets it when the class body ends.
        definition = engine.tasks.define(MethodType(function, object), options)
        task = ClassMethodTask(engine, definition, function)
        body[f"__tarry_task_{id(task)}__"] = _ClassWatcher(task)
        return task
    if kind is classmethod:
        raise ConfigError("declare a class method as a task in its class, or pass Class.method")
    if first and first.name == "self":
        if first.annotation is first.empty:
            owner = function.__qualname__.split(".")[-2]
            raise ConfigError(
                f"{function.__qualname__}() is an instance method, so each job must store its "
                f'instance. To allow that, annotate it: `self: "{owner}"`. Or make the task a '
                "static method, a class method or a function"
            )
        return InstanceMethodTask(engine, engine.tasks.define(function, options))
    definition = engine.tasks.define(function, options)
    return (AsyncTask if definition.is_async else SyncTask)(engine, definition)


class InstanceMethodTask(Task[..., Any]):
    """The instance is stored like any argument, under the name "self"."""

    _instance: tuple[object, ...] = ()

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or self._instance:
            return self
        bound = self._copy()
        bound._instance = (instance,)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._definition.call(*self._instance, *args, **kwargs)

    def prepare(self, /, *args: Any, **kwargs: Any) -> Call[Any]:
        return super().prepare(*self._instance, *args, **kwargs)


class ClassMethodTask(Task[..., Any]):
    """The class is not stored. Every job gets the class that declared the task."""

    _owner: type | None = None
    _reached_through: tuple[type, ...] = ()

    def __init__(
        self, engine: Engine, definition: Definition, function: Callable[..., Any]
    ) -> None:
        super().__init__(engine, definition)
        self._function = function
        self._unbound = with_dependencies(callables.as_function(function), definition.is_async)

    def __set_name__(self, owner: type, name: str) -> None:
        # This runs again if a decorator rebuilds the class, as `dataclass(slots=True)` does.
        if not self._reached_through:
            self._owner = owner
            self._definition.set_function(MethodType(self._function, owner))

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if self._reached_through:
            return self
        bound = self._copy()
        bound._reached_through = (owner or type(instance),)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._unbound(*self._reached_through, *args, **kwargs)

    def prepare(self, /, *args: Any, **kwargs: Any) -> Call[Any]:
        for cls in self._reached_through:
            if cls is not self._owner:
                raise InvalidArgument(
                    f"a job of {self.name} cannot get the subclass {cls.__name__} as its class. "
                    f"Declare the task in {cls.__name__} too"
                )
        return super().prepare(*args, **kwargs)


class _ClassWatcher:
    """Tells a task its class. `classmethod` does not pass `__set_name__` on to what it wraps."""

    def __init__(self, task: ClassMethodTask) -> None:
        self._task = task

    def __set_name__(self, owner: type, name: str) -> None:
        type.__delattr__(owner, name)
        self._task.__set_name__(owner, name)
        for attribute, value in list(vars(owner).items()):
            if type(value) is classmethod and value.__func__ is self._task:
                # From Python 3.13, `classmethod` does not call the task's `__get__`.
                type.__setattr__(owner, attribute, self._task)
            elif type(value) is staticmethod and value.__func__ is self._task:
                raise ConfigError(f"{self._task.name} is static: rename its first parameter")


def _class_body(function: object) -> dict[str, Any] | None:
    """Return the namespace of the function's class, if that class is being defined now."""
    owner = str(getattr(function, "__qualname__", "")).rpartition(".")[0]
    frame: FrameType | None = sys._getframe() if owner and not owner.endswith(">") else None
    while frame:
        if frame.f_code.co_qualname == owner and not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            return frame.f_locals
        frame = frame.f_back
    return None


def _first_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    return next(iter(callables.signature(function).parameters.values()), None)


def _takes_class(first: inspect.Parameter) -> bool:
    annotated_otherwise = (
        first.annotation is not first.empty and "type" not in str(first.annotation).lower()
    )
    return first.name in ("cls", "klass") and not annotated_otherwise

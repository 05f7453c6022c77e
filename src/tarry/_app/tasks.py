"""The app's methods that register tasks and what they need."""

import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from tarry._app.base import AppBase
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.api.commands import HandlerDecorator, handler_of
from tarry._jobs.api.job import Job
from tarry._jobs.api.options import JobOptions, Middleware, TaskOptions
from tarry._jobs.api.task import AsyncTask, SyncTask, Task, TaskDecorator
from tarry._jobs.model.injection import dependencies, with_dependencies

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Middleware)


class TaskMethods(AppBase):
    _handlers: dict[type, Task[..., Any]]

    @overload
    def task(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def task(
        self, function: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> SyncTask[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Any:
        """Register a function, sync or async, as a task."""
        if function is None:
            return lambda function: self.task(function, **options)
        if callable(options.get("middleware")):
            raise ConfigError("middleware= takes a list, as in middleware=[timing]")
        for middleware in options.get("middleware", ()):
            _check_middleware(middleware)
        task = self._engine.tasks.define(function, options)
        return (AsyncTask if task.is_async else SyncTask)(self._engine, task)

    @overload
    def handler(self, target: type[T], /, **options: Unpack[TaskOptions]) -> type[T]: ...  # type: ignore[overload-overlap]
    @overload
    def handler(  # type: ignore[overload-overlap]
        self, target: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def handler(
        self, target: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> SyncTask[P, R]: ...
    @overload
    def handler(self, /, **options: Unpack[TaskOptions]) -> HandlerDecorator: ...
    def handler(
        self, target: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Any:
        """Register a function that takes a command, or a command class with `handle()`."""
        if target is None:
            return lambda target: self.handler(target, **options)
        command, function = handler_of(target)
        if command in self._handlers:
            raise ConfigError(f"{command.__name__} has a handler already")
        task = self._handlers[command] = self.task(function, **options)
        if target is not command:
            return task
        if dependencies(function):  # so that a plain call of handle() gets them too
            target.handle = with_dependencies(target.handle, task._definition.is_async)  # type: ignore[attr-defined]
        return target

    def _handler(self, command: object, options: JobOptions) -> Task[..., Any]:
        if type(command) not in self._handlers:
            raise InvalidArgument(f"{type(command).__name__} has no @app.handler")
        return self._handlers[type(command)].using(**options)

    def dispatch(self, command: object, /, **options: Unpack[JobOptions]) -> Job[Any]:
        """Enqueue a command for its handler."""
        return self._handler(command, options).enqueue(command)

    async def adispatch(self, command: object, /, **options: Unpack[JobOptions]) -> Job[Any]:
        return await self._handler(command, options).aenqueue(command)

    def middleware(self, middleware: M, /) -> M:
        """Wrap every job in a generator that takes the run and yields once."""
        self._engine.middleware.append(_check_middleware(middleware))
        return middleware

    def on_start(self, hook: F, /) -> F:
        """Call `hook`, sync or async, once in each worker child before its first job."""
        if not callable(hook):
            raise ConfigError(f"on_start() takes a function, got {hook!r}")
        self._engine.on_start.append(hook)
        return hook

    def carry(self, variable: ContextVar[Any], type: Any, /, *, key: bool = True) -> None:
        """Capture a context variable at enqueue, and set it in the job.

        With `key`, its value also separates unique, debounced and cached calls.
        """
        self._core.carried.add(variable, type, key)

    def codec(
        self, type: type[T], /, *, dump: Callable[[T], Any], load: Callable[[Any], T]
    ) -> None:
        """Teach the app to store a type as JSON."""
        self._core.codec.register(type, dump, load)

    def reference(
        self, type: type[T], /, *, dump: Callable[[T], Any], load: Callable[[Any], Any]
    ) -> None:
        """Store a model as its id and load it afresh. `load` returns None if it is gone."""
        self._core.codec.reference(type, dump, load)


def _check_middleware(middleware: M) -> M:
    is_generator: bool = inspect.isgeneratorfunction(middleware)
    if not is_generator:
        raise ConfigError(f"middleware must be a plain generator that yields once: {middleware!r}")
    return middleware

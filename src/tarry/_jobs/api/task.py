"""A task as its user holds it: call it here, or enqueue it for a worker."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from msgspec.structs import replace

from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import aenqueue, enqueue
from tarry._jobs.api.job import Job
from tarry._jobs.api.options import JobOptions, with_options
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.state.engine import Engine

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S", contravariant=True)
T = TypeVar("T", covariant=True)

_PUBLIC = ("name", "using", "prepare", "enqueue", "aenqueue")


class Task(Generic[P, R]):
    """A function that `@app.task` has registered. Enqueue it for a worker, or call it directly.

    `P` stands for the function's parameters. `R` is the result of its job, whether the function is
    sync or async.

    Example:
        job = export.enqueue(7)
        export.using(delay=60, priority=5).enqueue(7)
        app.enqueue_many([export.prepare(user) for user in users])
    """

    def __init__(self, engine: Engine, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function)
        self._engine, self._definition = engine, definition
        self._settings = CallSettings.of(definition)
        if definition.is_async and hasattr(inspect, "markcoroutinefunction"):
            inspect.markcoroutinefunction(self)
        # A decorator above `@app.task` copies these to its wrapper, through `functools.wraps`.
        for name in _PUBLIC:
            vars(self).pop(name, None)  # left by a task that this one wraps
            vars(self)[name] = getattr(self, name)

    def _copy(self) -> Self:
        task = object.__new__(type(self))
        own = task.__dict__ = self.__dict__.copy()
        for name in _PUBLIC:
            if getattr(own.get(name), "__self__", None) is self:  # a test's mock is kept
                del own[name]
        return task

    @property
    def name(self) -> str:
        """The name that its jobs store. The default is `module.function`."""
        return self._definition.name

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run the function in this process, with its dependencies. No job is stored.

        Task options and middleware do not apply, and the arguments are not checked.
        """
        return self._definition.call(*args, **kwargs)

    def using(self, **options: Unpack[JobOptions]) -> Self:
        """Return a copy of this task whose jobs get these options. Durations are seconds.

        Args:
            queue: The queue, in place of the task's.
            priority: From -100 to 100. Higher runs first.
            delay: How long to wait before the job may start.
            at: When the job may start, as a `datetime` with a time zone. Not with `delay`.
            expires: A duration or a time. No attempt starts after it.
            owner: The user who may see the job, as text or a number.
            after: Jobs, or their ids, that must succeed first.
            connection: A database connection. The job is stored in its open transaction.
            key: Your own name for the job. While a job with this key is stored, enqueueing
                returns that job, with `duplicate` true.
            tags: Up to 20 texts by which `App.jobs` finds the job. The job passes them on to the
                jobs that it enqueues.
            timeout: The time limit of each attempt, in place of the task's.
            attempts: The number of attempts, in place of the task's.

        Raises:
            InvalidArgument: An option is unknown or has a wrong value.

        Example:
            charge.using(key="order:17", delay=60).enqueue(17)
        """
        task = self._copy()
        task._settings = with_options(self._settings, options)
        return task

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Return a call for `enqueue_many`, a chain, a batch or a schedule. Nothing is stored.

        It checks and encodes the arguments, and captures the carried values.

        Raises:
            InvalidArgument: An argument is missing, unknown or wrong. The message names it.
            TooLarge: The encoded arguments are over the size limit.
        """
        task, settings = self._definition, self._settings
        if task.has_key_paths:
            settings = replace(settings, given=task.signature.bind(args, kwargs))
        return Call(self._engine, task.name, task, task.signature.encode(args, kwargs), settings)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store a job with these arguments. It will then succeed, fail or be cancelled.

        Raises:
            InvalidArgument: An argument is missing, unknown or wrong. The message names it.
            TooLarge: The encoded arguments are over the size limit.
            StoreUnavailable: The store did not confirm. The job may still have been stored.

        Example:
            job = export.enqueue(7, start=date(2027, 1, 1))
            job.result(timeout=30)
        """
        return enqueue(self.prepare(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """The async form of `enqueue`. Concurrent calls share one commit."""
        return await aenqueue(self.prepare(*args, **kwargs))

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


# These let type checkers drop the first parameter of a task that is a method.


class _TakesSelf(Protocol[S, Q, T]):
    def prepare(_, /, self: S, *args: Q.args, **kwargs: Q.kwargs) -> Call[T]: ...


class _TakesClass(Protocol[S, Q, T]):
    def prepare(self, /, cls: type[S], *args: Q.args, **kwargs: Q.kwargs) -> Call[T]: ...


class SyncTask(Task[P, R]):
    """A task whose direct call returns the result."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

        @overload
        def __get__(
            self: "_TakesClass[S, Q, T]", instance: object, owner: type[S]
        ) -> "SyncTask[Q, T]": ...
        @overload
        def __get__(self, instance: None, owner: type) -> Self: ...
        @overload
        def __get__(self: "_TakesSelf[S, Q, T]", instance: S, owner: type) -> "SyncTask[Q, T]": ...
        @overload
        def __get__(self, instance: object, owner: type) -> Self: ...
        def __get__(self: Any, instance: object, owner: type) -> Any: ...


class AsyncTask(Task[P, R]):
    """A task whose direct call returns a coroutine."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...

        @overload
        def __get__(
            self: "_TakesClass[S, Q, T]", instance: object, owner: type[S]
        ) -> "AsyncTask[Q, T]": ...
        @overload
        def __get__(self, instance: None, owner: type) -> Self: ...
        @overload
        def __get__(self: "_TakesSelf[S, Q, T]", instance: S, owner: type) -> "AsyncTask[Q, T]": ...
        @overload
        def __get__(self, instance: object, owner: type) -> Self: ...
        def __get__(self: Any, instance: object, owner: type) -> Any: ...


class TaskDecorator(Protocol):
    """What `App.task` returns when it is given only options."""

    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncTask[P, R]: ...

"""A task as its user holds it: call it here, or enqueue it for a worker."""

import copy
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import aenqueue, enqueue
from tarry._jobs.api.job import Job
from tarry._jobs.api.options import JobOptions, with_options
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.state.engine import Engine

P = ParamSpec("P")
R = TypeVar("R")


class Task(Generic[P, R]):
    """A registered function. `R` is what its job results in, whether it is sync or async."""

    def __init__(self, engine: Engine, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function)
        self._engine, self._definition = engine, definition
        self._settings = CallSettings.of(definition)
        if definition.is_async and hasattr(inspect, "markcoroutinefunction"):
            inspect.markcoroutinefunction(self)

    @property
    def name(self) -> str:
        return self._definition.name

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run the function here and now, as if it were not a task."""
        return self._definition.call(*args, **kwargs)

    def using(self, **options: Unpack[JobOptions]) -> Self:
        """A copy of this task whose jobs get these options."""
        task = copy.copy(self)
        task._settings = with_options(self._settings, options)
        return task

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Check and encode the arguments, and capture the carried context. Store nothing."""
        task = self._definition
        return Call(
            self._engine, task.name, task, task.signature.encode(args, kwargs), self._settings
        )

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store a job. Once this returns, the job will succeed, fail or be cancelled."""
        return enqueue(self.prepare(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return await aenqueue(self.prepare(*args, **kwargs))

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


class SyncTask(Task[P, R]):
    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...


class AsyncTask(Task[P, R]):
    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncTask[P, R]: ...

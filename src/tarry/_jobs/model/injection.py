"""Parameters that a provider fills when the task runs, and cleans up after it."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, overload

from tarry._codec.annotations import signature_of
from tarry._core import callables
from tarry._errors import ConfigError
from tarry._jobs.model.current import CURRENT_RUN

T = TypeVar("T")


class Dependency:
    def __init__(self, provider: Callable[..., Any]) -> None:
        self.provider = provider
        self.needs = dependencies(provider)
        self._call = callables.as_function(provider) if self.needs else provider
        self._key = provider if isinstance(provider, Hashable) else id(provider)
        inner = _innermost(provider)
        self.is_async: bool = (
            callables.is_async(provider)
            or inspect.isasyncgenfunction(inner)
            or any(need.is_async for need in self.needs.values())
        )
        self._managed = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)

    def __repr__(self) -> str:
        return f"Depends({callables.short_name(self.provider)})"

    # What `__exit__` returns is ignored. A provider that only rolls back must not hide the error.

    def _open(self, value: Any, stack: ExitStack | AsyncExitStack) -> Any:
        if not self._managed:
            return value
        manager = contextmanager(lambda: value)() if inspect.isgenerator(value) else value

        def leave(*error: Any) -> None:
            manager.__exit__(*_unless_suspension(error))

        entered = manager.__enter__()
        stack.push(leave)
        return entered

    async def _aopen(self, value: Any, stack: AsyncExitStack) -> Any:
        if inspect.iscoroutine(value):
            return await value
        manager = asynccontextmanager(lambda: value)() if inspect.isasyncgen(value) else value
        if not (self._managed and hasattr(manager, "__aenter__")):
            return self._open(value, stack)

        async def leave(*error: Any) -> None:
            await manager.__aexit__(*_unless_suspension(error))

        entered = await manager.__aenter__()
        stack.push_async_exit(leave)
        return entered

    def enter(self, stack: ExitStack, made: dict[object, Any]) -> Any:
        if self._key not in made:
            needs = {name: need.enter(stack, made) for name, need in self.needs.items()}
            if inspect.iscoroutine(value := self._call(**needs)):
                value.close()
                raise ConfigError(f"{self!r} is async: make the function that needs it `async def`")
            made[self._key] = self._open(value, stack)
        return made[self._key]

    async def aenter(self, stack: AsyncExitStack, made: dict[object, Any]) -> Any:
        if self._key not in made:
            needs = {name: await need.aenter(stack, made) for name, need in self.needs.items()}
            made[self._key] = await self._aopen(self._call(**needs), stack)
        return made[self._key]


def _unless_suspension(error: tuple[Any, ...]) -> tuple[Any, ...]:
    """A suspension is no failure. A rollback would lose what the job's finished steps wrote."""
    steps = getattr(CURRENT_RUN.get(None), "_steps", None)
    return (None, None, None) if steps and steps.suspension.is_suspension(error[1]) else error


def _innermost(provider: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose body runs, under any decorators, partials and callable objects."""
    inner = inspect.unwrap(provider)
    if isinstance(inner, partial):
        return _innermost(inner.func)
    if inspect.isroutine(inner) or isinstance(inner, type):
        return inner
    return _innermost(type(inner).__call__)


@overload
def Depends(provider: Callable[..., AsyncIterator[T]], /) -> T: ...
@overload
def Depends(provider: Callable[..., Iterator[T]], /) -> T: ...
@overload
def Depends(provider: Callable[..., Awaitable[T]], /) -> T: ...
@overload
def Depends(provider: Callable[..., T], /) -> T: ...
def Depends(provider: Callable[..., Any], /) -> Any:
    """Use as a parameter's default, to fill the parameter each time the function runs.

    It works in tasks, handlers, cached functions and other providers. The value is not stored, and
    `enqueue` refuses it as an argument. A direct call may pass it, as a test does with a fake.

    Args:
        provider: A callable that returns the value, or a generator that yields it. The code after
            `yield` runs when the task ends, and sees the task's exception. A suspension
            is a normal end. A provider runs once
            for each attempt. An async provider needs an async task.

    Raises:
        ConfigError: `provider` is not callable.

    Example:
        def get_db() -> Iterator[Session]:
            with Session(engine) as db:
                yield db

        @app.task
        def archive(order: int, db: Session = tarry.Depends(get_db)) -> None: ...
    """
    if not callable(provider):
        raise ConfigError(f"Depends() takes a function, got {provider!r}")
    return Dependency(provider)


def dependencies(function: Callable[..., Any]) -> dict[str, Dependency]:
    try:
        parameters = callables.signature(function).parameters.values()
    except ValueError:  # a built-in, such as dict
        return {}
    for parameter in parameters:
        marks = getattr(parameter.annotation, "__metadata__", ())
        misplaced = any(isinstance(mark, Dependency) for mark in marks)
        kind = type(parameter.default)
        if misplaced or (kind.__module__, kind.__name__) == ("fastapi.params", "Depends"):
            raise ConfigError(
                f"{callables.short_name(function)}(): write the dependency as a default "
                f"with tarry's Depends, `{parameter.name}: T = tarry.Depends(provider)`"
            )
    return {p.name: p.default for p in parameters if isinstance(p.default, Dependency)}


def with_dependencies(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """Return `function`, with the dependencies that its caller leaves out filled in."""
    needs = dependencies(function)
    if not needs:
        return function
    if not is_async and has_async_dependency(function):
        name = callables.short_name(function)
        raise ConfigError(f"{name}() has an async dependency: make it `async def`")
    signature = signature_of(function)
    by_position = any(
        signature.parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY for name in needs
    )

    def absent(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        given = signature.bind(*args, **kwargs).arguments
        return [name for name in needs if name not in given]

    def invoke(args: tuple[Any, ...], kwargs: dict[str, Any], values: dict[str, Any]) -> Any:
        if not by_position:  # other defaults stay out, because a decorator may supply them
            return function(*args, **kwargs, **values)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments.update(values)
        return function(*bound.args, **bound.kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        made: dict[object, Any] = {}
        with ExitStack() as stack:
            values = {name: needs[name].enter(stack, made) for name in absent(args, kwargs)}
            result = invoke(args, kwargs, values)
            # After a wrapper that looked sync, the body has not run yet.
            return _await_within(stack.pop_all(), result) if inspect.iscoroutine(result) else result

    async def acall(*args: Any, **kwargs: Any) -> Any:
        made: dict[object, Any] = {}
        async with AsyncExitStack() as stack:
            values = {name: await needs[name].aenter(stack, made) for name in absent(args, kwargs)}
            result = invoke(args, kwargs, values)
            return await result if inspect.isawaitable(result) else result

    return wraps(function)(acall if is_async else call)


def has_async_dependency(function: Callable[..., Any]) -> bool:
    return any(need.is_async for need in dependencies(function).values())


async def _await_within(stack: ExitStack, result: Awaitable[T]) -> T:
    with stack:
        return await result

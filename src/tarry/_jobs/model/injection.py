"""Parameters that a provider fills when the task runs, and cleans up after it."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, overload

from tarry._codec.annotations import signature_of
from tarry._errors import ConfigError

T = TypeVar("T")


class Dependency:
    def __init__(self, provider: Callable[..., Any]) -> None:
        self.provider = provider
        self.needs = dependencies(provider)
        self._key = provider if isinstance(provider, Hashable) else id(provider)
        inner = _innermost(provider)
        self.is_async: bool = (
            inspect.iscoroutinefunction(inner)
            or inspect.isasyncgenfunction(inner)
            or any(need.is_async for need in self.needs.values())
        )
        self._managed = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)

    def __repr__(self) -> str:
        return f"Depends({getattr(self.provider, '__name__', self.provider)})"

    # An exit's answer is dropped: a provider that only rolls back must not make the job succeed.

    def _open(self, value: Any, stack: ExitStack | AsyncExitStack) -> Any:
        if not self._managed:
            return value
        manager = contextmanager(lambda: value)() if inspect.isgenerator(value) else value

        def leave(*error: Any) -> None:
            manager.__exit__(*error)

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
            await manager.__aexit__(*error)

        entered = await manager.__aenter__()
        stack.push_async_exit(leave)
        return entered

    def enter(self, stack: ExitStack, made: dict[object, Any]) -> Any:
        if self._key not in made:
            needs = {name: need.enter(stack, made) for name, need in self.needs.items()}
            made[self._key] = self._open(self.provider(**needs), stack)
        return made[self._key]

    async def aenter(self, stack: AsyncExitStack, made: dict[object, Any]) -> Any:
        if self._key not in made:
            needs = {name: await need.aenter(stack, made) for name, need in self.needs.items()}
            made[self._key] = await self._aopen(self.provider(**needs), stack)
        return made[self._key]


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
    """As a parameter's default: fill it by calling `provider` each time the task runs.

    A generator's code after `yield` runs when the task ends, and sees the task's exception.
    """
    if not callable(provider):
        raise ConfigError(f"Depends() takes a function, got {provider!r}")
    return Dependency(provider)


def dependencies(function: Callable[..., Any]) -> dict[str, Dependency]:
    try:
        parameters = signature_of(function).parameters.values()
    except ValueError:  # a built-in, such as dict
        return {}
    for parameter in parameters:
        marks = getattr(parameter.annotation, "__metadata__", ())
        misplaced = any(isinstance(mark, Dependency) for mark in marks)
        kind = type(parameter.default)
        if misplaced or (kind.__module__, kind.__name__) == ("fastapi.params", "Depends"):
            raise ConfigError(
                f"{getattr(function, '__name__', function)}(): write the dependency as a default "
                f"with tarry's Depends, `{parameter.name}: T = tarry.Depends(provider)`"
            )
    return {p.name: p.default for p in parameters if isinstance(p.default, Dependency)}


def with_dependencies(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """`function`, with the dependencies that its caller leaves out filled in."""
    needs = dependencies(function)
    if not needs:
        return function
    if not is_async and any(need.is_async for need in needs.values()):
        raise ConfigError(f"{function.__name__}() has an async dependency: make it `async def`")
    signature = signature_of(function)

    def bind(*args: Any, **kwargs: Any) -> tuple[inspect.BoundArguments, list[str]]:
        bound = signature.bind(*args, **kwargs)
        absent = [name for name in needs if name not in bound.arguments]
        bound.apply_defaults()
        return bound, absent

    def call(*args: Any, **kwargs: Any) -> Any:
        bound, absent = bind(*args, **kwargs)
        made: dict[object, Any] = {}
        with ExitStack() as stack:
            for name in absent:
                bound.arguments[name] = needs[name].enter(stack, made)
            return function(*bound.args, **bound.kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        bound, absent = bind(*args, **kwargs)
        made: dict[object, Any] = {}
        async with AsyncExitStack() as stack:
            for name in absent:
                bound.arguments[name] = await needs[name].aenter(stack, made)
            return await function(*bound.args, **bound.kwargs)

    return wraps(function)(acall if is_async else call)

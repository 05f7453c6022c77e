"""Parameters that a provider fills when the task runs, and cleans up after it."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeVar, overload

from tarry._errors import ConfigError

T = TypeVar("T")


class Dependency:
    def __init__(self, provider: Callable[..., Any]) -> None:
        self.provider = provider
        self.needs = dependencies(provider)
        inner = inspect.unwrap(provider)
        self.is_async: bool = (
            inspect.iscoroutinefunction(inner)
            or inspect.isasyncgenfunction(inner)
            or any(need.is_async for need in self.needs.values())
        )
        self._managed = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        self._call = provider
        if inspect.isgeneratorfunction(provider):
            self._call = contextmanager(provider)
        elif inspect.isasyncgenfunction(provider):
            self._call = asynccontextmanager(provider)

    def __repr__(self) -> str:
        return f"Depends({getattr(self.provider, '__name__', self.provider)})"

    def enter(self, stack: ExitStack, made: dict[object, Any]) -> Any:
        if self.provider not in made:
            value = self._call(**{n: need.enter(stack, made) for n, need in self.needs.items()})
            made[self.provider] = stack.enter_context(value) if self._managed else value
        return made[self.provider]

    async def aenter(self, stack: AsyncExitStack, made: dict[object, Any]) -> Any:
        if self.provider not in made:
            needs = {n: await need.aenter(stack, made) for n, need in self.needs.items()}
            value = self._call(**needs)
            if self._managed and hasattr(value, "__aenter__"):
                value = await stack.enter_async_context(value)
            elif self._managed:
                value = stack.enter_context(value)
            elif inspect.iscoroutine(value):
                value = await value
            made[self.provider] = value
        return made[self.provider]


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
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in, such as dict
        return {}
    return {p.name: p.default for p in parameters if isinstance(p.default, Dependency)}


def with_dependencies(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """`function`, with the dependencies that its caller leaves out filled in."""
    needs = dependencies(function)
    if not needs:
        return function
    if not is_async and any(need.is_async for need in needs.values()):
        raise ConfigError(f"{function.__name__}() has an async dependency: make it `async def`")
    signature = inspect.signature(function)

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

    return acall if is_async else call

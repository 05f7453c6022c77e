"""Command objects: a value whose type says which task handles it."""

import inspect
import types
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from tarry._codec.annotations import scope_of, signature_of
from tarry._codec.nodes import UnsupportedType
from tarry._core import callables
from tarry._errors import ConfigError
from tarry._jobs.api.task import AsyncTask, SyncTask

P = ParamSpec("P")
R = TypeVar("R")


class HandlerDecorator(Protocol):
    """What `App.handler` returns when it is given only options."""

    @overload
    def __call__(self, target: type[R], /) -> type[R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, R], /) -> SyncTask[P, R]: ...


def handler_of(target: Callable[..., Any]) -> tuple[type, Callable[..., Any]]:
    """The command's class, and a function that takes the command as its first argument."""
    if isinstance(target, type):
        return target, _handle_of(target)
    if not callable(target):
        raise ConfigError(f"a handler must be a function or a command class, got {target!r}")
    name = callables.short_name(target)
    try:
        command = scope_of(target).resolve(_first(target).annotation)
    except UnsupportedType as problem:
        raise ConfigError(f"{name}() {problem}, above its handler") from None
    if command is Any or not isinstance(command, type):
        raise ConfigError(f"annotate the first parameter of {name}() with its command's class")
    return command, target


def _handle_of(command: type) -> Callable[..., Any]:
    """A copy of `handle`, named for the class, whose `self` is annotated so that it is stored."""
    handle = inspect.getattr_static(command, "handle", None)
    if not inspect.isfunction(handle):
        raise ConfigError(f"{command.__name__} needs a handle(self) method to be a command")
    handle = cast(types.FunctionType, callables.as_function(handle))
    function = types.FunctionType(
        handle.__code__, handle.__globals__, command.__name__, handle.__defaults__,
        handle.__closure__,
    )  # fmt: skip
    function.__kwdefaults__ = handle.__kwdefaults__
    function.__module__, function.__qualname__ = command.__module__, command.__qualname__
    signature, first = signature_of(handle), _first(handle).replace(annotation=command)
    parameters = [first, *list(signature.parameters.values())[1:]]
    vars(function).update(
        __wrapped__=handle, __signature__=signature.replace(parameters=parameters)
    )
    return function


def _first(function: Callable[..., Any]) -> inspect.Parameter:
    for parameter in callables.signature(function).parameters.values():
        return parameter
    raise ConfigError(
        f"{callables.short_name(function)}() must take the command as its first parameter"
    )

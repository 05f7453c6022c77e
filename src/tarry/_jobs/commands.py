"""Command objects: a value whose type says which task handles it."""

import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

from tarry._errors import ConfigError


def handler_of(target: Callable[..., Any]) -> tuple[type, Callable[..., Any]]:
    """The command's class, and a function that takes the command as its first argument."""
    if isinstance(target, type):
        handle = getattr(target, "handle", None)
        if not inspect.isfunction(handle):
            raise ConfigError(f"{target.__name__} needs a handle() method to be a command")
        # A copy, whose first parameter is annotated so that the codec knows what to store.
        function = types.FunctionType(
            handle.__code__, handle.__globals__, target.__name__, handle.__defaults__,
            handle.__closure__,
        )  # fmt: skip
        function.__kwdefaults__ = handle.__kwdefaults__
        function.__module__, function.__qualname__ = target.__module__, target.__qualname__
        function.__annotations__ = {**handle.__annotations__, _first(handle).name: target}
        return target, function

    annotation = _first(target).annotation
    if isinstance(annotation, str):
        holder = types.SimpleNamespace(__annotations__={"command": annotation})
        try:
            annotation = typing.get_type_hints(holder, inspect.unwrap(target).__globals__)[
                "command"
            ]
        except NameError:
            raise ConfigError(f"define {annotation} at module level, above its handler") from None
    if not isinstance(annotation, type) or annotation is inspect.Parameter.empty:
        raise ConfigError(f"annotate the first parameter of {target.__name__}() with its command")
    return annotation, target


def _first(function: Callable[..., Any]) -> inspect.Parameter:
    for parameter in inspect.signature(function).parameters.values():
        return parameter
    raise ConfigError(f"{function.__name__}() must take the command as its first parameter")

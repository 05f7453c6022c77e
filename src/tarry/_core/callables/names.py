"""What a callable is called."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tarry._codec.class_names import module_name
from tarry._core.callables.source import wrapped_by


def named(function: Callable[..., Any]) -> Any:
    """Return what gives the callable its name: itself, a partial's function, or its class."""
    if isinstance(getattr(function, "__qualname__", None), str):
        return function
    inner = function.func if isinstance(function, partial) else wrapped_by(function)
    return type(function) if inner is None else named(inner)


def short_name(function: Callable[..., Any]) -> str:
    """Return the name for messages, such as "send"."""
    return str(named(function).__name__)


def default_name(function: Callable[..., Any]) -> str:
    """Return the name that is stored, such as "shop.mail.send"."""
    owner = named(function)
    return f"{module_name(str(getattr(owner, '__module__', None)))}.{owner.__qualname__}"

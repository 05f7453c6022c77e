"""Passing arguments to a decorator that looks for them in `**kwargs`.

The cache binds a call to its parameters, and then passes every argument by position if it can. A
wrapper that has `kwargs["user"]` would not find that argument, and one that sets it would pass it
twice.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from tarry._core.callables.source import attributes, source_of
from tarry._core.callables.wrapper_calls import WrapperCalls


def _keywords_used(function: object) -> set[str]:
    names: set[str] = set()
    while (wrapped := attributes(function).get("__wrapped__")) is not None:
        source = source_of(function)
        if source and (calls := WrapperCalls.of_wrapper(source, wrapped)):
            names |= calls.keywords_named
        function = wrapped
    return names


def with_keywords(
    run: Callable[..., Any], declared: object, signature: Signature
) -> Callable[..., Any]:
    """Return `run`, changed to take by position what the wrappers of `declared` need by name."""
    used = _keywords_used(declared).intersection(signature.parameters)
    if not used:
        return run
    positional = [it for it in signature.parameters.values() if it.kind < it.VAR_POSITIONAL]
    first = next(
        (
            place
            for place, it in enumerate(positional)
            if it.name in used and it.kind is Parameter.POSITIONAL_OR_KEYWORD
        ),
        len(positional),
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= len(positional):  # else `*args` has values, which need all the positions
            kwargs |= {it.name: value for it, value in zip(positional[first:], args[first:])}  # noqa: B905
            args = args[:first]
        for name in used.intersection(kwargs):
            if kwargs[name] is signature.parameters[name].default:
                del kwargs[name]
        return run(*args, **kwargs)

    return call

"""Whether calling something gives a coroutine or a generator."""

import ast
import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

from tarry._core.callables.source import Source, attributes, closure, python_function, source_of

_Test = Callable[[Any], bool]
_LRU_CACHE = type(lru_cache(len))
_MAX_LAYERS = 12


def is_async(function: object) -> bool:
    """Whether every call returns a coroutine.

    A plain wrapper over an `async def` counts if each of its `return` statements passes the
    coroutine on. One that runs the coroutine itself does not. Neither does one that is unclear,
    so after False the caller must still check what a call returns.
    """
    return inspect.iscoroutinefunction(function) or _gives(function, inspect.iscoroutinefunction)


def is_plain_generator(function: object) -> bool:
    """Whether every call returns a generator that is not async."""
    return inspect.isgeneratorfunction(function) or _gives(function, inspect.isgeneratorfunction)


def is_generator(function: object) -> bool:
    """Whether every call returns a generator, sync or async, and so runs nothing."""
    return (
        is_plain_generator(function)
        or inspect.isasyncgenfunction(function)
        or _gives(function, inspect.isasyncgenfunction)
    )


def _gives(target: Any, test: _Test, path: tuple[int, ...] = ()) -> bool:
    if id(target) in path or len(path) > _MAX_LAYERS:
        return False
    kind = type(target)  # isinstance() would wake a lazy proxy
    if kind is FunctionType and not (target.__closure__ or vars(target)):
        return test(target)
    gives = partial(_gives, test=test, path=(*path, id(target)))
    if kind in (MethodType, staticmethod, classmethod):
        return gives(target.__func__)
    if issubclass(kind, partial):
        return gives(target.func)
    if kind is _LRU_CACHE:
        return gives(target.__wrapped__)
    if (function := python_function(target)) is None:
        return False
    if test(function):
        return True
    if function.__code__.co_flags & _SUSPENDS:
        return False
    # Source is read only for a callable that holds a function of this kind.
    held = [*closure(function).values(), *attributes(target).values()]
    if not any(gives(it) for it in held if _may_be_wrapped(it)):
        return False
    source = source_of(target)
    return source is not None and _returns_only(source, gives, test is inspect.iscoroutinefunction)


_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def _may_be_wrapped(value: object) -> bool:
    return type(value) in (FunctionType, MethodType, partial) or "__wrapped__" in attributes(value)


def _returns_only(source: Source, gives: _Test, coroutines: bool) -> bool:
    """Whether each `return` gives the result of calling something that passes `gives`."""
    nodes = list(source.own_nodes())
    nested = {it.name for it in nodes if coroutines and isinstance(it, ast.AsyncFunctionDef)}
    assigned = {
        target: it.value for it in nodes if isinstance(it, ast.Assign) for target in it.targets
    }

    def is_result(value: ast.expr | None) -> bool:
        if not isinstance(value, ast.Call):
            return False
        return getattr(value.func, "id", None) in nested or gives(source.resolve(value.func))

    def holds_result(name: str) -> bool:
        stores = [
            it
            for it in nodes
            if isinstance(it, ast.Name) and it.id == name and isinstance(it.ctx, ast.Store)
        ]
        return bool(stores) and all(is_result(assigned.get(it)) for it in stores)

    values = [it.value for it in nodes if isinstance(it, ast.Return)]
    return bool(values) and all(
        holds_result(it.id) if isinstance(it, ast.Name) else is_result(it) for it in values
    )

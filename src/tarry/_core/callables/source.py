"""Reading a wrapper's source. Python has no other way to see what it does without running it."""

import ast
import inspect
import linecache
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source(NamedTuple):
    node: FunctionNode
    names: dict[str, Any]  # its closure, and `self` if it is a method
    globals: dict[str, Any]

    def resolve(self, expression: ast.expr) -> Any:
        """Return the value of `name` or `name.attribute`, or None. No user code runs."""
        if isinstance(expression, ast.Name):
            return self.names.get(expression.id, self.globals.get(expression.id))
        if isinstance(expression, ast.Attribute):
            return inspect.getattr_static(self.resolve(expression.value), expression.attr, None)
        return None

    def own_nodes(self) -> Iterator[ast.AST]:
        """Yield the nodes of its body, but not those inside nested functions."""
        body = self.node.body
        pending: list[ast.AST] = list(body) if isinstance(body, list) else [ast.Return(body)]
        while pending:
            yield (node := pending.pop())
            if not isinstance(node, FunctionNode | ast.ClassDef):
                pending.extend(ast.iter_child_nodes(node))


def source_of(target: object) -> Source | None:
    """Return the source of a function, or of an object's `__call__`, if it has any."""
    function = python_function(target)
    if function is None or (node := _parse(function.__code__)) is None:
        return None
    code = function.__code__
    # A local variable hides a global of the same name.
    names = dict.fromkeys((*code.co_varnames, *code.co_cellvars)) | closure(function)
    if function is not target and code.co_argcount:
        names[code.co_varnames[0]] = target
    return Source(node, names, function.__globals__)


def python_function(target: object) -> FunctionType | None:
    """Return the function that runs first when `target` is called, unless it is written in C."""
    function = target if type(target) is FunctionType else type(target).__call__
    return function if type(function) is FunctionType else None


def closure(function: FunctionType) -> dict[str, Any]:
    """Return the captured variables. One that has no value yet counts as None."""
    values = dict.fromkeys(function.__code__.co_freevars)
    for name, cell in zip(values, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def attributes(value: object) -> dict[str, Any]:
    """Return an object's own attributes. Unlike `vars`, this does not wake a lazy proxy."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def wrapped_by(wrapper: Any) -> Any:
    """Return the callable that a decorator has wrapped, or None."""
    if wrapt_function(wrapper):
        return wrapper.__wrapped__
    if (type(wrapper).__module__, type(wrapper).__name__) == ("asgiref.sync", "AsyncToSync"):
        return wrapper.awaitable
    return attributes(wrapper).get("__wrapped__")


def wrapt_function(wrapper: Any) -> FunctionType | None:
    """Return the function of (wrapped, instance, args, kwargs) behind a `wrapt` decorator."""
    function = wrapper._self_wrapper if hasattr(type(wrapper), "_self_parent") else None
    return function if type(function) is FunctionType else None


@lru_cache(maxsize=256)
def _parse(code: CodeType) -> FunctionNode | None:
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        text = "".join(inspect.getblock(lines))
        tree = ast.parse(f"if True:\n{text}" if text[:1].isspace() else text)
    except (SyntaxError, tokenize.TokenError):
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, FunctionNode) and getattr(node, "name", "<lambda>") == code.co_name
    ]
    return found[0] if len(found) == 1 else None

"""Telling a function that is declared again from another function with the same name."""

import inspect
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from tarry._core.callables.source import attributes, closure

# These bound the work for a function that captures a large object.
_MAX_ITEMS = 1000
_MAX_VALUES = 400

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
# These define `==`, but it compares the objects in them by identity.
_COMPARE_BY_IDENTITY = (MethodType, BuiltinMethodType, MappingProxyType, tuple, *_WEAK)


class Declaration:
    """A callable's code, and the values that it had captured when it was declared."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._whole = _Snapshot.take(function)
        inner = inspect.unwrap(function)
        while isinstance(inner, partial | MethodType):
            inner = inspect.unwrap(inner.func if isinstance(inner, partial) else inner.__func__)
        self._code = _Code(inner) if type(inner) is FunctionType else None

    def repeats(self, earlier: "Declaration") -> bool:
        """Whether this comes from a reloaded module, or from a factory that was called alike."""
        if self._code and earlier._code and self._code.is_reload_of(earlier._code):
            return True
        return self._whole.matches(earlier._whole)


class _Code:
    def __init__(self, function: FunctionType) -> None:
        self.code, self._globals = function.__code__, function.__globals__
        self._spec = self._globals.get("__spec__")  # a reload keeps the globals but replaces this

    def is_reload_of(self, earlier: "_Code") -> bool:
        new, old = self.code, earlier.code
        if new is old or (new.co_filename, new.co_qualname) != (old.co_filename, old.co_qualname):
            return False
        if self._globals is not earlier._globals or self._spec is not earlier._spec:
            return True
        if new.co_name == "<lambda>":  # one line can hold several
            return new == old and list(new.co_positions()) == list(old.co_positions())
        return new.co_firstlineno == old.co_firstlineno


class _Snapshot:
    """A value and its parts as they are now. They may change before the next declaration."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._code = _Code(value) if type(value) is FunctionType else None
        self._parts: dict[Any, _Snapshot] | None = None

    @classmethod
    def take(cls, function: object) -> "_Snapshot":
        """Read breadth first, so that the limit leaves out only the most distant values."""
        root, seen, count = cls(function), set(), 0
        pending = deque([(root, True)])
        while pending and count < _MAX_VALUES:
            snapshot, direct = pending.popleft()
            value = snapshot._value
            if id(value) in seen or (parts := _parts(value, direct)) is None:
                continue
            seen.add(id(value))
            snapshot._parts = {key: cls(it) for key, it in parts.items()}
            direct = direct and type(value) in (FunctionType, MethodType, partial)
            inner = [it for it in snapshot._parts.values() if type(it._value) not in _SCALARS]
            pending.extend((it, direct) for it in inner)
            count += len(parts)
        return root

    def matches(self, earlier: "_Snapshot") -> bool:
        if self._value is earlier._value:
            return True
        if _class_name(self._value) != _class_name(earlier._value):
            return False
        if self._code and earlier._code and self._code.code is not earlier._code.code:
            return self._code.is_reload_of(earlier._code)
        new, old = self._parts, earlier._parts
        if new is not None and old is not None:
            return new.keys() == old.keys() and all(new[key].matches(old[key]) for key in new)
        return not _is_value(self._value) or _equal(self._value, earlier._value)


def _class_name(value: Any) -> tuple[str, str]:
    """A class counts by its name, because a factory or a reload makes it anew."""
    named = value if issubclass(type(value), type) else type(value)
    return named.__module__, named.__qualname__


def _is_value(value: object) -> bool:
    """Whether `==` compares its content, as for a number, a date or a path."""
    kind: Any = type(value)
    if issubclass(kind, _COMPARE_BY_IDENTITY):
        return False
    return kind is ModuleType or (kind.__eq__ is not object.__eq__ and kind.__hash__ is not None)


def _equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except Exception:
        return False


def _parts(value: Any, direct: bool) -> dict[Any, Any] | None:
    """Return what a value consists of, or None if it is compared as a whole."""
    kind: Any = type(value)
    if kind is FunctionType:
        defaults = dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
        described: dict[str, Any] = {"(name)": (value.__module__, value.__qualname__)}
        with suppress(NameError):  # from Python 3.14, reading annotations evaluates them
            described["(annotations)"] = repr(value.__annotations__)
        return closure(value) | defaults | described
    if kind is MethodType:
        return {"function": value.__func__, "self": value.__self__}
    if kind is BuiltinMethodType:
        return {"name": value.__qualname__, "self": value.__self__}
    if issubclass(kind, _WEAK):
        return None
    if issubclass(kind, partial):
        return {**dict(enumerate((value.func, *value.args))), **value.keywords}
    if issubclass(kind, list | tuple | deque):
        return {"length": len(value), **dict(enumerate(islice(value, _MAX_ITEMS)))}
    if issubclass(kind, set | bytearray):
        return {"items": frozenset(value) if issubclass(kind, set) else bytes(value)}
    if issubclass(kind, dict | MappingProxyType):
        # A subclass inside an object is skipped. A web app keeps its settings in one, and its
        # factory is often called with other settings.
        return dict(islice(value.items(), _MAX_ITEMS)) if direct or kind is dict else None
    if issubclass(kind, type) or (_is_value(value) and not hasattr(kind, "__dataclass_fields__")):
        return None
    parts = attributes(value)
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    parts[name] = slot.__get__(value)
    if not parts and kind.__eq__ is not object.__eq__:  # an array, for example
        return {"text": repr(value)}
    return parts

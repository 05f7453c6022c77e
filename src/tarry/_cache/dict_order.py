"""The order of the dicts in an argument. The codec's keys ignore it, but a function may not."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import NoneType
from typing import Any

from tarry._codec.registry import Registrations

_SCALARS = frozenset({str, int, float, bool, NoneType, bytes})

DictOrder = list[list[Any]]  # the keys of each dict that has two or more


def dict_order(value: Any, registry: Registrations) -> DictOrder:
    """The codec must have accepted `value`, so that it is known to have no cycle."""
    if type(value) is dict and _SCALARS.issuperset(map(type, value.values())):  # the usual case
        return [list(value)] if len(value) > 1 else []
    return [list(found) for found in _dicts_in(value, registry)]


def restore_dict_order(copy: Any, order: DictOrder, registry: Registrations) -> None:
    """Give a decoded value the order of the original. The codec reorders a `TypedDict`."""
    for found, keys in zip(_dicts_in(copy, registry), order, strict=False):
        if isinstance(found, MutableMapping) and list(found) != keys and found.keys() == set(keys):
            for key in keys:
                found[key] = found.pop(key)


def _dicts_in(value: Any, registry: Registrations) -> Iterator[Mapping[Any, Any]]:
    if isinstance(value, Mapping) and len(value) > 1:
        yield value
    for part in _parts(value, registry):
        if type(part) not in _SCALARS:
            yield from _dicts_in(part, registry)


def _parts(value: Any, registry: Registrations) -> Iterable[Any]:
    cls = type(value)
    if cls is not dict and cls is not list:
        for base in cls.__mro__:
            if found := registry.get(base):
                if found.is_reference:
                    return ()
                value = found.dump(value)  # the order of a dump's own keys is not the caller's
                cls = type(value)
                break
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | deque):
        return value
    if hasattr(cls, "__pydantic_fields__"):
        names, extra = cls.__pydantic_fields__, getattr(value, "__pydantic_extra__", None)
        return [*(getattr(value, name, None) for name in names), extra]
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif hasattr(cls, "__attrs_attrs__"):
        names = [field.name for field in cls.__attrs_attrs__]
    else:
        names = getattr(cls, "__struct_fields__", ())
    return [getattr(value, name, None) for name in names]

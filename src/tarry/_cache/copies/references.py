"""Copies of objects whose class was given to `app.reference`, and that belong to no known ORM."""

import inspect
from types import MemberDescriptorType
from typing import Any

import msgspec

from tarry._cache.copies.copier import Copier, Parts

_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into the interpreter
_IMMUTABLE_TYPE = 1 << 8  # set for most classes that are written in C


def can_copy(cls: type) -> bool:
    """Whether all of an instance is in its attributes, and a copy can equal the original."""
    if cls.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
        return False
    return issubclass(cls, msgspec.Struct) or all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        for base in cls.__mro__[:-1]
        if base.__module__ != "typing"
    )


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    }


class AttributeCopier(Copier):
    name = "object"
    may_be_reference = True

    def schema(self, cls: Any) -> object:
        declared = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
        assigned = getattr(getattr(cls.__init__, "__code__", None), "co_names", ())
        return [declared, sorted(_slots(cls)), assigned]

    def take_apart(self, value: Any) -> Parts:
        slots = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
        return Parts(None, [slots, dict(getattr(value, "__dict__", {}))])

    def create(self, cls: Any, head: Any) -> Any:
        if issubclass(cls, msgspec.Struct):  # only its constructor can allocate a struct
            return cls(**dict.fromkeys(cls.__struct_fields__))
        return object.__new__(cls)

    def fill(self, value: Any, state: Any) -> None:
        in_slots, in_dict = state
        slots = _slots(type(value))
        for name, item in in_slots.items():
            slots[name].__set__(value, item)
        if in_dict:
            vars(value).update(in_dict)


OBJECT = AttributeCopier()

"""How the objects of one kind are taken apart and built again."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple


class Parts(NamedTuple):
    """An object, as values that the codec can store without an annotation."""

    head: Any  # enough to create the object and to hash it; holds no other copy
    state: Any  # the rest; may hold other copies, and cycles


class LazyQuery(NamedTuple):
    run: Callable[[], object]
    arun: Callable[[], Awaitable[object]]


class NotLoaded(Exception):
    """These queries must run before the value can be copied."""

    def __init__(self, *queries: LazyQuery) -> None:
        self.queries = queries


class OnlyIdKnown(Exception):
    """The object has lost its data and cannot load it. It can still be stored as a reference."""


class Copier:
    """All objects of a value are created first, then all are filled, and then all are finished."""

    name = ""  # stored
    may_be_reference = False  # whether an object that cannot be copied may be stored as its id

    def class_name(self, cls: type) -> str:
        return f"{cls.__module__}:{cls.__qualname__}"

    def find_class(self, name: str) -> type | None:
        """Look among the classes that are already imported. This never imports a module."""
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        return found if isinstance(found, type) else None

    def schema(self, cls: Any) -> object:
        """Plain data that changes when stored copies no longer fit the class."""
        return None

    def take_apart(self, value: Any) -> Parts:
        raise NotImplementedError

    def create(self, cls: Any, head: Any) -> Any:
        raise NotImplementedError

    def fill(self, value: Any, state: Any) -> None:
        """Set what needs only the existence of the other objects."""

    def finish(self, value: Any, state: Any) -> None:
        """Set what needs the attributes of the other objects."""

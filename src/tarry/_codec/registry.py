"""The types that an app has registered with `app.codec` and `app.reference`."""

import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from tarry._codec.annotations import scope_of
from tarry._codec.custom import Registration
from tarry._errors import ConfigError

T = TypeVar("T")

Registrations = Mapping[type, Registration]


class TypeRegistry:
    def __init__(self) -> None:
        self._registered: dict[type, Registration] = {}
        # Of all the app's functions, for a value that belongs to no one function.
        self.packages: set[str] = set()
        # Each change makes a new view. Compiled nodes that hold an older view are out of date.
        self.registry = MappingProxyType(self._registered)

    def register(self, type_: type[T], dump: Callable[[T], Any], load: Callable[[Any], T]) -> None:
        """Store `type_` as what `dump` gives: plain JSON, or the type of load's parameter."""
        if inspect.iscoroutinefunction(load):
            raise ConfigError("app.codec(): load must not be async; app.reference() allows that")
        self._add("codec", type_, dump, load)

    def reference(
        self, type_: type[T], dump: Callable[[T], Any], load: Callable[[Any], Any]
    ) -> None:
        """Store `type_` and its subclasses as an id, and load them afresh when decoding."""
        self._add("reference", type_, dump, load)

    def register_file(
        self, type_: type[T], dump: Callable[[T], Any], load: Callable[[Any], T]
    ) -> None:
        """Register `tarry.File`, whose ids `file_ids` must be able to find in the JSON."""
        self._add("file", type_, dump, load)

    def _add(
        self, kind: str, type_: type, dump: Callable[[Any], Any], load: Callable[[Any], Any]
    ) -> None:
        if not isinstance(type_, type):
            raise ConfigError(f"app.{kind}() takes a class, got {type_!r}")
        if not callable(dump) or not callable(load) or inspect.iscoroutinefunction(dump):
            raise ConfigError(
                f"app.{kind}({type_.__name__}): dump and load must be functions, and dump not async"
            )
        self._registered[type_] = Registration(
            dump, load, scope_of(load), kind == "reference", kind == "file"
        )
        self.registry = MappingProxyType(self._registered)

"""An app's registered types, and the codecs made from them."""

import inspect
from collections.abc import Callable, Collection
from types import MappingProxyType
from typing import Any, TypeVar

from tarry._codec.custom import Registration
from tarry._codec.hints import Scope, scope_of
from tarry._codec.signature import Signature
from tarry._codec.values import ValueCodec
from tarry._errors import ConfigError

T = TypeVar("T")


class Codec:
    """Safe across threads and fork without a lock: a race at worst compiles something twice."""

    def __init__(self) -> None:
        self._registered: dict[type, Registration] = {}
        self._values: dict[Any, ValueCodec] = {}
        # A new view after each change tells compiled plans that they are out of date.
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

    def _add(
        self, kind: str, type_: type, dump: Callable[[Any], Any], load: Callable[[Any], Any]
    ) -> None:
        if not isinstance(type_, type):
            raise ConfigError(f"app.{kind}() takes a class, got {type_!r}")
        if not callable(dump) or not callable(load) or inspect.iscoroutinefunction(dump):
            raise ConfigError(
                f"app.{kind}({type_.__name__}): dump and load must be functions, and dump not async"
            )
        self._registered[type_] = Registration(dump, load, scope_of(load), kind == "reference")
        self.registry = MappingProxyType(self._registered)

    def value(self, annotation: Any) -> ValueCodec:
        try:
            return self._values[annotation]
        except KeyError:
            made = ValueCodec(self, annotation, Scope({}, {}))
            return self._values.setdefault(annotation, made)
        except TypeError:  # Annotated with unhashable metadata
            return ValueCodec(self, annotation, Scope({}, {}))

    def signature(
        self, function: Callable[..., Any], name: str, skip: Collection[str] = ()
    ) -> Signature:
        """`skip` names the parameters that are supplied when the function runs, and not stored."""
        return Signature(self, function, name, skip)

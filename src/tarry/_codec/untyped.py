"""The node for values with no annotation. It tags whatever is not plain JSON with its type."""

import enum
import pathlib
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any, Protocol

from tarry._codec import models
from tarry._codec.class_names import class_name, find_class, package_of
from tarry._codec.containers import PAIRS, CollectionNode, DictNode, JsonNode
from tarry._codec.nodes import (
    Mismatch,
    Node,
    Placeholder,
    UnsupportedType,
    Walk,
    describe,
    tag_of,
)
from tarry._codec.records import is_attrs, record_for
from tarry._codec.registry import Registrations
from tarry._codec.scalars import ADDRESSES, FLOAT, SCALARS, STR
from tarry._codec.stand_ins import plain_value

_EXTENSION = "extension"


class Extension(Protocol):
    """Stores some classes in its own way. It is asked before the registry and the built-in types.

    The node for `object` must load whatever any of its nodes has dumped.
    """

    def node_for(self, cls: type) -> Node | None: ...


class UntypedNode(JsonNode):
    """Stores `(1, 2)` as `{"$type": "tuple", "value": [1, 2]}`.

    A stored name can make this node build an object. So it builds only enums, registered classes,
    and classes with fields from `packages`. `local_classes` are those defined beside the function.
    """

    def __init__(
        self,
        registry: Registrations,
        extension: Extension | None,
        packages: Collection[str],
        local_classes: Iterable[type],
        compile_class: Callable[[type], Node],
    ) -> None:
        super().__init__()
        self._registry, self._extension, self._packages = registry, extension, packages
        self._local_classes, self._compile_class = tuple(local_classes), compile_class
        self.parts[dict] = DictNode(STR, self, any_key=self)
        self._by_class: dict[type, tuple[str, Node]] = {}

    @cached_property
    def _built_in(self) -> dict[type, tuple[str, Node]]:
        collections = {cls: CollectionNode(cls, self) for cls in (tuple, set, frozenset)}
        named = {cls: (it.name, it) for cls, it in (SCALARS | ADDRESSES | collections).items()}
        return named | {type(pathlib.Path()): named[pathlib.Path]}

    @cached_property
    def _by_tag(self) -> dict[str, Node]:
        return dict(self._built_in.values())

    def accepts(self, value: Any) -> bool:
        return type(value) in self.kinds

    def dump_other(self, value: Any, walk: Walk, depth: int) -> Any:
        if not walk.extended:
            raise self.wrong_value(value)
        cls = value.node.types[0] if type(value) is Placeholder else type(value)
        found = self._by_class.get(cls) or self._choose(cls)
        if found is None:
            if (plain := plain_value(value)) is not value:
                return self.dump(plain, walk, depth)
            for base in cls.__mro__:
                if base in self.parts:
                    return self.parts[base].dump(value, walk, depth)
                if found := self._built_in.get(base):
                    break
            else:
                raise self._unsupported(value)
        tag, node = found
        if type(value) is Placeholder:
            node = value.node
        return walk.tagged(tag, node.dump(value, walk, depth))

    def _choose(self, cls: type) -> tuple[str, Node] | None:
        """The tag and node with which this class comes back as itself."""
        found: tuple[str, Node] | None
        if self._extension and (node := self._extension.node_for(cls)):
            found = _EXTENSION, node
        elif named := self._registered_as(cls) or self._named_as(cls):
            found = class_name(named), self._node_of(named)
        elif not (found := self._built_in.get(cls)):
            return None
        return self._by_class.setdefault(cls, found)

    def _registered_as(self, cls: type) -> type | None:
        for base in cls.__mro__:
            found = self._registry.get(base)
            if found and (found.is_reference or base is cls):
                return base
        return None

    def _named_as(self, cls: type) -> type | None:
        if self._may_build(cls):
            # pydantic makes a class for `Page[Cat]`, which another process may not have made yet.
            named = models.generic_origin(cls)
            if self._find(class_name(named)) is named:
                return named
        return None

    def _may_build(self, cls: type) -> bool:
        if cls in self._registry or issubclass(cls, enum.Enum) or models.is_url(cls):
            return True
        return _has_fields(cls) and package_of(cls.__module__) in self._packages

    def _find(self, name: str) -> type | None:
        for cls in (*self._registry, *self._local_classes):
            if name.endswith(cls.__qualname__) and class_name(cls) == name:
                return cls
        return find_class(name)

    def _node_of(self, cls: type) -> Node:
        name = class_name(cls)
        try:
            return self._by_tag.get(name) or self._by_tag.setdefault(name, self._compile_class(cls))
        except UnsupportedType as problem:
            raise Mismatch(str(problem)) from None

    def _unsupported(self, value: Any) -> Mismatch:
        cls = type(value)
        if self._may_build(cls):
            advice = "other processes cannot find its class; define it at the top of a module"
        elif _has_fields(cls):
            advice = (
                f"its class is from the package {package_of(cls.__module__)!r}, "
                "and the function is not; annotate it with its type"
            )
        elif hasattr(cls, "__next__") or (hasattr(cls, "__iter__") and hasattr(cls, "__len__")):
            advice = "convert it to a list or a dict"
        else:
            advice = f"register app.codec({cls.__name__}, dump=..., load=...) or app.reference(...)"
        return Mismatch(f"is {describe(value)}, which tarry cannot store: {advice}")

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        cls = type(data)
        if cls is not list and cls is not dict:
            return data
        if not walk.tags:
            return super().load(data, walk, depth)
        tag = tag_of(data)
        if tag is None or tag == PAIRS:
            return self.parts[cls].load(data, walk, depth)
        if tag == FLOAT.name:
            return FLOAT.load(data, walk, depth)
        return (self._by_tag.get(tag) or self._node_for_tag(tag)).load(data["value"], walk, depth)

    def _node_for_tag(self, tag: str) -> Node:
        if tag == _EXTENSION and self._extension and (node := self._extension.node_for(object)):
            return node
        cls = self._find(tag)
        if cls is None:
            raise Mismatch(
                f"has the type {tag[:200]!r}, which this process has not imported or registered"
            )
        if not self._may_build(cls):
            raise Mismatch(
                f"has the type {tag!r}, which needs an annotation: it is not a registered class, "
                "an enum, or a class with fields from the function's package"
            )
        return self._node_of(cls)


def _has_fields(cls: type) -> bool:
    return models.is_model(cls) or is_attrs(cls) or record_for(cls) is not None

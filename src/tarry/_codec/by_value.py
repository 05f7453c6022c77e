"""Encoding arguments by the classes of their values, for `app.send`, which has no annotations."""

from collections.abc import Mapping
from typing import Any

from tarry._codec.annotations import AnnotationScope
from tarry._codec.compiler import Compiler
from tarry._codec.containers import JSON, CollectionNode, DictNode
from tarry._codec.custom import Registration
from tarry._codec.nodes import MAX_BYTES, Mismatch, Node, UnsupportedType, Walk, describe
from tarry._codec.scalars import SCALARS, STR
from tarry._codec.signature import encode_object
from tarry._codec.values import run_node
from tarry._errors import InvalidArgument


class _AnyKeyNode(Node):
    _kinds = frozenset({str})

    def __init__(self, any_value: Node) -> None:
        self.any_value = any_value

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        data = self.any_value.dump(value, walk, depth)
        if type(data) not in (str, int):
            raise Mismatch(f"must be stored as a string or an integer, got {describe(value)}")
        return data


class _AnyValueNode(Node):
    _kinds = JSON.kinds

    def __init__(self, registry: Mapping[type, Registration]) -> None:
        self.registry = registry
        self.nodes: dict[type, Node] = {}

    def accepts(self, value: Any) -> bool:
        return True

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        cls = type(value)
        if cls not in self.nodes:
            self.nodes[cls] = SCALARS.get(cls) or self._compile(cls)
        return self.nodes[cls].dump(value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        return data

    def _compile(self, cls: type) -> Node:
        if issubclass(cls, Mapping):
            return DictNode(_AnyKeyNode(self), self, Mapping)
        if cls in (list, tuple, set, frozenset):
            return CollectionNode(cls, self)
        try:
            if cls is not object:
                return Compiler(self.registry, untyped=self).compile(cls, AnnotationScope({}, {}))
        except UnsupportedType:
            if base := next((base for base in cls.__mro__ if base in SCALARS), None):
                return SCALARS[base]
        raise Mismatch(
            f"has the type {cls.__name__}, which cannot be sent by name; "
            "pass its JSON form, or import the task and use its enqueue()"
        )


def encode_by_value(
    arguments: Mapping[str, Any], what: str, registry: Mapping[type, Registration] = {}
) -> bytes:
    """`what` starts each error message, as in "reports.export()"."""
    if not isinstance(arguments, Mapping):
        raise InvalidArgument(
            f"{what}: the arguments must be a dict by parameter name, got {describe(arguments)}"
        )
    any_value, walk, parts = _AnyValueNode(registry), Walk(MAX_BYTES), {}
    for name, value in arguments.items():
        name = run_node(STR.dump, name, walk, f"{what}: the name of an argument")
        parts[name] = run_node(any_value.dump, value, walk, f"{what}: {name[:100]!r}")
    return encode_object(parts, what, walk)

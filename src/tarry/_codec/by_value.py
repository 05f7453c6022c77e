"""Encoding arguments by the classes of their values, for `app.send`, which has no annotations.

The receiver may have annotations, so a value gets its natural JSON form: a date is a string and a
tuple is an array. Only a value that format 1 refuses gets a tag, which is read with or without
an annotation.
"""

from collections.abc import Mapping
from typing import Any

from tarry._codec.annotations import AnnotationScope
from tarry._codec.compiler import Compiler, compiler_for
from tarry._codec.containers import JSON, CollectionNode, DictNode
from tarry._codec.custom import Registration
from tarry._codec.nodes import MAX_BYTES, Mismatch, Node, UnsupportedType, Walk, describe
from tarry._codec.scalars import ADDRESSES, SCALARS, STR, TextNode
from tarry._codec.signature import encode_object
from tarry._codec.stand_ins import plain_value
from tarry._codec.values import run_node
from tarry._errors import InvalidArgument

_COLLECTIONS = (list, tuple, set, frozenset)


class _AnyKeyNode(Node):
    _kinds = frozenset({str})

    def __init__(self, any_value: Node) -> None:
        self.any_value = any_value

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        data = self.any_value.dump(value, walk, depth)
        if type(data) not in (str, int):
            raise Mismatch(f"must be stored as a string or an integer, got {describe(value)}")
        return data


class _AnyDictNode(DictNode):
    def fit_an_object(self, keys: Any) -> bool:
        try:
            walk = Walk()
            return len({str(self.key.dump(key, walk, 0)) for key in keys}) == len(keys)
        except Mismatch:
            return False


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
            try:
                self.nodes[cls] = SCALARS.get(cls) or self._compile(cls)
            except Mismatch:
                if not walk.extended or (plain := plain_value(value)) is value:
                    raise
                return self.dump(plain, walk, depth)
        node, new_forms = self.nodes[cls], walk.new_forms
        data = node.dump(value, walk, depth)
        if isinstance(node, TextNode) and (walk.new_forms > new_forms or cls in ADDRESSES):
            if not walk.extended:
                raise self.wrong_value(value)
            return walk.tagged(node.name, data)
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        return data

    def _compile(self, cls: type) -> Node:
        if issubclass(cls, Mapping):
            tagging = compiler_for(self.registry, AnnotationScope({}, {}), ()).untyped
            return _AnyDictNode(_AnyKeyNode(self), self, Mapping, tagging)
        if cls in _COLLECTIONS:
            return CollectionNode(cls, self)
        try:
            if cls is not object:
                return Compiler(self.registry, untyped=self).compile(cls, AnnotationScope({}, {}))
        except UnsupportedType:
            if base := next((base for base in cls.__mro__ if base in SCALARS), None):
                return SCALARS[base]
            if base := next((it for it in _COLLECTIONS if issubclass(cls, it)), None):
                return CollectionNode(base, self)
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
    any_value = _AnyValueNode(registry)
    try:
        return _encode(arguments, what, any_value, Walk(MAX_BYTES))
    except InvalidArgument:
        pass
    return _encode(arguments, what, any_value, Walk(MAX_BYTES).extend())


def _encode(arguments: Mapping[str, Any], what: str, any_value: Node, walk: Walk) -> bytes:
    parts = {}
    for name, value in arguments.items():
        name = run_node(STR.dump, name, walk, f"{what}: the name of an argument")
        parts[name] = run_node(any_value.dump, value, walk, f"{what}: {name[:100]!r}")
    return encode_object(parts, what, walk)

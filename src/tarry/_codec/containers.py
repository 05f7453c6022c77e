"""Nodes for lists, tuples, sets, dicts and plain JSON."""

import re
from collections.abc import Sequence
from functools import cached_property
from types import NoneType
from typing import Any

import msgspec

from tarry._codec.nodes import JSON_KINDS, Mismatch, Node, Walk, describe, tag_of, with_article
from tarry._codec.scalars import FLOAT, INT, MAX_DIGITS, STR

sorted_json = msgspec.json.Encoder(order="sorted").encode
PAIRS = "pairs"  # the tag of a dict that cannot be a JSON object
_INTEGER = re.compile(rf"0|-?[1-9][0-9]{{0,{MAX_DIGITS}}}")


class CollectionNode(Node):
    """A list, set, frozenset or tuple of any length, stored as an array."""

    _kinds = frozenset({list})

    def __init__(self, cls: type, item: Node) -> None:
        self.cls, self.item = cls, item
        self.unordered = cls in (set, frozenset)
        self.types = (set, frozenset) if self.unordered else (cls,)
        self.name, self.expected = cls.__name__, with_article(cls.__name__)
        self.plain = cls is list and item.plain
        self.native = item.native

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if not self.accepts(value):
            return self.dump_other(value, walk, depth)
        depth = walk.enter(len(value), depth)
        dump = self.item.dump
        data: list[Any] = []
        try:
            for item in value:
                data.append(dump(item, walk, depth))
        except Mismatch as problem:
            problem.at(f"[{len(data)}]")
            raise
        if self.unordered and walk.canonical:
            data.sort(key=sorted_json)
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) is not list:
            return self.load_other(data, walk, depth)
        depth = walk.enter(len(data), depth)
        load = self.item.load
        items: list[Any] = []
        try:
            for item in data:
                items.append(load(item, walk, depth))
        except Mismatch as problem:
            problem.at(f"[{len(items)}]")
            raise
        try:
            return items if self.cls is list else self.cls(items)
        except TypeError:
            raise Mismatch("must hold only hashable items") from None


class TupleNode(Node):
    """A tuple with a type for each position."""

    name, types = "tuple", (tuple,)
    _kinds = frozenset({list})

    def __init__(self, items: Sequence[Node]) -> None:
        self.items = items
        self.expected = f"a tuple of length {len(items)}"
        self.native = all(item.native for item in items)

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if not isinstance(value, tuple):
            return self.dump_other(value, walk, depth)
        return self._each("dump", value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) is not list:
            return self.load_other(data, walk, depth)
        return tuple(self._each("load", data, walk, depth))

    def _each(self, action: str, items: Sequence[Any], walk: Walk, depth: int) -> list[Any]:
        if len(items) != len(self.items):
            raise Mismatch(f"must be {self.expected}, got one of length {len(items)}")
        depth = walk.enter(len(items), depth)
        done: list[Any] = []
        try:
            for node, item in zip(self.items, items, strict=True):
                done.append(getattr(node, action)(item, walk, depth))
        except Mismatch as problem:
            problem.at(f"[{len(done)}]")
            raise
        return done


class DictNode(Node):
    """An object if its keys dump as all strings or all integers, else an array of pairs.

    `any_key` is given for keys with no annotation. It is used once a key is not a string.
    """

    name = "dict"

    def __init__(
        self, key: Node, item: Node, accepted: type = dict, any_key: Node | None = None
    ) -> None:
        self.key, self.item, self.any_key = key, item, any_key
        self.types, self.expected = (accepted,), with_article(accepted.__name__)
        self.plain = key is STR and item.plain
        self.native = key in (STR, INT) and item.native

    @cached_property
    def _paired(self) -> bool:
        return self.key.kinds != {str} and self.key.kinds != {int}

    @property
    def kinds(self) -> frozenset[type]:
        return frozenset({list if self._paired else dict})

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if not self.accepts(value):
            return self.dump_other(value, walk, depth)
        depth = walk.enter(len(value), depth)
        # A multi-dict's items() leave values out.
        if type(value) is not dict and isinstance(value, dict) and dict(value.items()) != value:
            raise self.wrong_value(value)
        key_node = self.key
        if key_node is STR and not walk.tags:
            return self._dump_object(value, walk, depth)
        if walk.extended and self.any_key and not self.fit_an_object(value):
            key_node = self.any_key
        pairs = []
        for key, item in value.items():
            try:
                name = key_node.dump(key, walk, depth)
            except Mismatch as problem:
                raise Mismatch(f"has a key that {problem.message}") from None
            try:
                pairs.append([name, self.item.dump(item, walk, depth)])
            except Mismatch as problem:
                problem.at(f"[{describe(key)}]")
                raise
        if self._paired:
            return sorted(pairs, key=sorted_json) if walk.canonical else pairs
        if not walk.tags or (
            key_node is self.key and all(type(it) in (str, int) for it, _ in pairs)
        ):
            data = {str(name): item for name, item in pairs}
            if len(data) != len(pairs):
                raise Mismatch("has two keys that are the same in JSON")
            if not walk.tags or tag_of(data) is None:
                return data
        return walk.tagged(PAIRS, sorted(pairs, key=sorted_json) if walk.canonical else pairs)

    def _dump_object(self, value: Any, walk: Walk, depth: int) -> dict[str, Any]:
        """The usual case. Its errors need no path, because the second pass repeats them."""
        dump, data = self.item.dump, {}
        for key, item in value.items():
            name = STR.dump(key, walk, depth)
            data[name] = dump(item, walk, depth)
        if len(data) != len(value):
            raise Mismatch("has two keys that are the same in JSON")
        return data

    def fit_an_object(self, keys: Any) -> bool:
        return all(type(key) is str for key in keys)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        key_node, paired = self.key, self._paired
        if walk.tags and tag_of(data) == PAIRS:
            data, key_node, paired = data["value"], self.any_key or self.key, True
        elif walk.tags and tag_of(data) is not None:
            raise self.wrong_data(data)
        if type(data) is not (list if paired else dict):
            raise self.wrong_data(data)
        if paired and any(type(pair) is not list or len(pair) != 2 for pair in data):
            raise Mismatch("must be an array of [key, value] pairs")
        depth = walk.enter(len(data), depth)
        numbered = not paired and key_node.kinds == {int}
        value = {}
        for name, item in data.items() if isinstance(data, dict) else data:
            try:
                number = numbered and _INTEGER.fullmatch(name)
                key = key_node.load(int(name) if number else name, walk, depth)
            except Mismatch as problem:
                raise Mismatch(f"has a key that {problem.message}") from None
            try:
                item = self.item.load(item, walk, depth)
            except Mismatch as problem:
                problem.at("[...]")  # keys are the caller's data too
                raise
            try:
                value[key] = item
            except TypeError:
                raise Mismatch("has a key that is not hashable") from None
        if len(value) != len(data):
            raise Mismatch("has the same key twice")
        return value


class JsonNode(Node):
    """Accepts only the exact JSON classes, which decode as equal."""

    name, expected, types = "json", "plain JSON", tuple(JSON_KINDS)
    verbatim = frozenset({NoneType, bool, int, str})
    plain = native = True
    _kinds = frozenset(JSON_KINDS)

    def __init__(self) -> None:
        self.parts: dict[type, Node] = {
            int: INT,
            str: STR,
            float: FLOAT,
            list: CollectionNode(list, self),
            dict: DictNode(STR, self),
        }

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if node := self.parts.get(type(value)):
            return node.dump(value, walk, depth)
        if value is None or type(value) is bool:
            return value
        return self.dump_other(value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) is list or type(data) is dict:
            depth = walk.enter(len(data), depth)
            for item in data.values() if isinstance(data, dict) else data:
                if type(item) is list or type(item) is dict:
                    JsonNode.load(self, item, walk, depth)
        return data


JSON = JsonNode()

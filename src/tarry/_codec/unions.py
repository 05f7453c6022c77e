"""Nodes that delegate to other nodes: unions, recursive aliases and constraints."""

from collections.abc import Sequence
from functools import cached_property
from types import NoneType
from typing import Annotated, Any

import msgspec

from tarry._codec.nodes import (
    JSON_KINDS,
    TAG,
    Mismatch,
    Node,
    Placeholder,
    Walk,
    join_with_or,
    tag_of,
)
from tarry._codec.scalars import FLOAT, NONE
from tarry._codec.stand_ins import plain_value


class UnionNode(Node):
    """Writes {"$type": name, "value": ...} only where JSON would not tell the members apart.

    Nothing stored depends on the members' order, because typing treats `A | B` and `B | A` as one
    and may use either order in another process.
    """

    def __init__(self, members: dict[str, Node], usual: Node | None = None) -> None:
        self.named = members
        self.tags = {node: tag for tag, node in members.items()}
        # Float goes last because it also takes ints.
        self.members = sorted(self.tags, key=lambda node: node is FLOAT)
        self.untagged = [node for node in self.members if node.plain or node is usual]
        self.name = " | ".join(sorted(members))
        self.expected = join_with_or(node.expected for node in members.values())
        self.verbatim = frozenset().union(*(node.verbatim for node in self.members))
        self.plain = all(node.plain for node in self.members)
        self.native = (
            len(members) == 2 and NONE in self.tags and all(node.native for node in self.members)
        )

    @cached_property
    def _by_kind(self) -> dict[type, list[Node]]:
        return {kind: [node for node in self.members if kind in node.kinds] for kind in JSON_KINDS}

    @property
    def kinds(self) -> frozenset[type]:
        kinds = {kind for kind, nodes in self._by_kind.items() if nodes}
        if not self.plain and any(len(nodes) > 1 for nodes in self._by_kind.values()):
            kinds.add(dict)
        return frozenset(kinds)

    def accepts(self, value: Any) -> bool:
        return any(node.accepts(value) for node in self.members)

    def _tagged(self, data: Any, walk: Walk) -> Node | None:
        if type(data) is not dict or (self.plain and not walk.tags):
            return None
        return self.named.get(tag_of(data) or "")

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if value is None and NONE in self.tags:
            return None
        nodes = [node for node in self.members if node.accepts(value)]
        if len(nodes) > 1:
            cls = type(value)
            nodes.sort(key=lambda n: (cls not in n.types, not n.plain, n is FLOAT, self.tags[n]))
        if walk.extended:
            return self._dump_extended(nodes, value, walk, depth)
        return self._dump_first(nodes, value, walk, depth)

    def _dump_extended(self, nodes: list[Node], value: Any, walk: Walk, depth: int) -> Any:
        """Prefer a member that takes the value as it is to one that converts it."""
        if len(nodes) > 1:
            walk.extended = False
            try:
                return self._dump_first(nodes, value, walk, depth)
            except Mismatch:
                pass
            finally:
                walk.extended = True
        if nodes:
            if self._takes_any and self.named["json"] not in nodes:
                nodes = [*nodes, self.named["json"]]
            return self._dump_first(nodes, value, walk, depth)
        if not self._takes_any and (plain := plain_value(value)) is not value:
            return self.dump(plain, walk, depth)
        try:
            return self._dump_first(self._converting, value, walk, depth)
        except Mismatch as problem:
            if problem.path or self._takes_any:
                raise
        raise self.wrong_value(value)

    @cached_property
    def _converting(self) -> list[Node]:
        """The members, in the order in which to try a value that is of none of their classes."""
        return sorted(self.members, key=lambda node: (node.name != "json", self.tags[node]))

    @property
    def _takes_any(self) -> bool:
        return "json" in self.named

    def _dump_first(self, nodes: list[Node], value: Any, walk: Walk, depth: int) -> Any:
        problems = []
        for node in nodes:
            bytes_left, files, new_forms = walk.bytes_left, len(walk.file_ids), walk.new_forms
            try:
                data = node.dump(value, walk, depth)
            except Mismatch as problem:
                problems.append(problem)
                walk.undo(bytes_left, files, new_forms)
                continue
            if walk.new_forms > new_forms:
                if node is FLOAT and self._tagged(data, walk) is node:
                    return data  # NaN and infinity already have the tag that they would get
                kind = type(data)
                if kind not in node.kinds or any(
                    other is not node and kind in other.kinds for other in self.untagged
                ):
                    return walk.tagged(self.tags[node], data)
            shared = node not in self.untagged and len(self._by_kind[type(data)]) > 1
            if shared or (type(data) is dict and self._tagged(data, walk)):
                return {TAG: self.tags[node], "value": data}
            return data
        raise _deepest(problems) if problems else self.wrong_value(value)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if tagged := self._tagged(data, walk):
            return tagged.load(
                data if tagged is FLOAT and walk.tags else data["value"], walk, depth
            )
        nodes = self._by_kind[type(data)]
        if walk.tags and (tag := tag_of(data)) and not self._takes_any:
            # A writer without this annotation tags a value with the full name of its class.
            nodes = [node for node in self.members if node.is_own_tag(tag)] or nodes
        if len(nodes) == 1:
            return nodes[0].load(data, walk, depth)
        problems, fits = [], {}
        for node in sorted(nodes or self.members, key=lambda node: node not in self.untagged):
            bytes_left, pending, files = walk.bytes_left, len(walk.pending), len(walk.file_ids)
            try:
                fits[self.tags[node]] = node.load(data, walk, depth)
            except Mismatch as problem:
                problems.append(problem)
                del walk.pending[pending:]
                walk.undo(bytes_left, files, walk.new_forms)
                continue
            if node in self.untagged:
                break
        if len(fits) == 1:
            return fits.popitem()[1]
        if fits:
            raise Mismatch(
                f"could be {join_with_or(fits)}; say which, as in "
                f'{{"{TAG}": "{next(iter(fits))}", "value": ...}}'
            )
        deepest = _deepest(problems)
        raise deepest if deepest.path else self.wrong_data(data)


def _deepest(problems: Sequence[Mismatch]) -> Mismatch:
    return max(problems, key=lambda problem: len(problem.path))


class AliasNode(Node):
    """The place where a recursive alias mentions itself."""

    target: Node

    def __init__(self, name: str) -> None:
        self.name = self.expected = name

    @property
    def kinds(self) -> frozenset[type]:
        return self.target.kinds

    def accepts(self, value: Any) -> bool:
        return self.target.accepts(value)

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        return self.target.dump(value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        return self.target.load(data, walk, depth)


class NoneDefaultNode(AliasNode):
    """`name: str = None`, where the default allows a value that the annotation does not."""

    def __init__(self, target: Node) -> None:
        self.target = target
        self.name, self.expected, self.types = target.name, target.expected, target.types
        self.verbatim, self.native = target.verbatim, target.native

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if value is None and walk.extended and NoneType not in self.kinds:
            walk.new_forms += 1
            return None
        return self.target.dump(value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if data is None and walk.extended and NoneType not in self.kinds:
            walk.new_forms += 1
            return None
        return self.target.load(data, walk, depth)


def with_default(node: Node, default: Any) -> Node:
    """The node for a parameter or field that has this default."""
    return NoneDefaultNode(node) if default is None and NoneType not in node.verbatim else node


class ConstrainedNode(AliasNode):
    """`Annotated[T, msgspec.Meta(...)]`."""

    def __init__(self, target: Node, rules: Sequence[msgspec.Meta]) -> None:
        self.target, self.rules = target, rules
        self.name, self.expected, self.types = target.name, target.expected, target.types
        self.plain = target.plain

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        data = self.target.dump(value, walk, depth)
        self._check(self.target.convert(plain_value(value)) if walk.extended else value)
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        value = self.target.load(data, walk, depth)
        self._check(value)
        return value

    def _check(self, value: Any) -> None:
        if value is None or type(value) is Placeholder:
            return
        cls = next((cls for cls in self.types if isinstance(value, cls)), type(value))
        try:
            msgspec.convert(value, Annotated[float if self.target is FLOAT else cls, *self.rules])
        except msgspec.ValidationError as error:
            raise Mismatch(f"breaks its constraint: {error}") from None

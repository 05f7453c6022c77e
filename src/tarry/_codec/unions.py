"""Nodes that delegate to other nodes: unions, recursive aliases and constraints."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import msgspec

from tarry._codec.nodes import (
    JSON_KINDS,
    LimitExceeded,
    Mismatch,
    Node,
    Placeholder,
    Walk,
    join_with_or,
)
from tarry._codec.scalars import FLOAT, NONE

TAG = "$type"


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

    def _tagged(self, data: Any) -> Node | None:
        if self.plain or type(data) is not dict or len(data) != 2 or "value" not in data:
            return None
        return self.named.get(tag) if type(tag := data.get(TAG)) is str else None

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        nodes = [node for node in self.members if node.accepts(value)]
        if len(nodes) > 1:
            cls = type(value)
            nodes.sort(key=lambda n: (cls not in n.types, not n.plain, n is FLOAT, self.tags[n]))
        problems = []
        for node in nodes:
            bytes_left, files = walk.bytes_left, len(walk.file_ids)
            try:
                data = node.dump(value, walk, depth)
            except Mismatch as problem:
                problems.append(problem)
                _undo(walk, bytes_left, files)
                continue
            shared = node not in self.untagged and len(self._by_kind[type(data)]) > 1
            if shared or self._tagged(data):
                return {TAG: self.tags[node], "value": data}
            return data
        raise _deepest(problems) if problems else self.wrong_value(value)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if tagged := self._tagged(data):
            return tagged.load(data["value"], walk, depth)
        nodes = self._by_kind[type(data)]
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
                _undo(walk, bytes_left, files)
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


def _undo(walk: Walk, bytes_left: int, files: int) -> None:
    """Undo a failed try. Recursive unions can need very many tries, so their total is limited."""
    del walk.file_ids[files:]
    walk.union_budget -= bytes_left - walk.bytes_left
    walk.bytes_left = bytes_left
    if walk.union_budget < 0:
        raise LimitExceeded("takes too many tries to match to the members of its union")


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


class ConstrainedNode(AliasNode):
    """`Annotated[T, msgspec.Meta(...)]`."""

    def __init__(self, target: Node, rules: Sequence[msgspec.Meta]) -> None:
        self.target, self.rules = target, rules
        self.name, self.expected, self.types = target.name, target.expected, target.types
        self.plain = target.plain

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        data = self.target.dump(value, walk, depth)
        self._check(value)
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

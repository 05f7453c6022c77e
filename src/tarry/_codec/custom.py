"""Nodes for the types that an application registers: codecs and references."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tarry._codec.annotations import AnnotationScope
from tarry._codec.containers import sorted_json
from tarry._codec.nodes import Mismatch, Node, Placeholder, Walk, tag_of, with_article
from tarry._errors import TarryError


class MissingReference(TarryError, LookupError):
    """An argument refers to an object that no longer exists.

    The `load` function given to `app.reference` returned None. The job is not retried.
    """


class Registration(NamedTuple):
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]
    scope: AnnotationScope  # in which to read load's annotation
    is_reference: bool
    is_file: bool


class RegisteredNode(Node):
    stored_form: Node  # for the result of `dump`; set later, because it may contain this node

    def __init__(self, cls: type, registration: Registration) -> None:
        self.cls, self.types, self.registration = cls, (cls,), registration
        self.name, self.expected = cls.__name__, with_article(cls.__name__)

    @property
    def kinds(self) -> frozenset[type]:
        return self.stored_form.kinds

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) is Placeholder and value.node is self:
            return self.stored_form.dump(value.content, walk, depth)
        if not isinstance(value, self.cls):
            return self.dump_other(value, walk, depth)
        try:
            content = self.registration.dump(value)
        except Exception as error:
            raise Mismatch(f"made the dump for {self.name} raise {error!r:.200}") from error
        return self.dump_content(value, content, walk, depth)

    def dump_content(self, value: Any, content: Any, walk: Walk, depth: int) -> Any:
        try:
            return self.stored_form.dump(content, walk, depth)
        except Mismatch as problem:
            raise Mismatch(
                f"is {self.expected} whose dump{''.join(problem.path)} {problem.message} "
                "(the type is that of load's parameter)"
            ) from None

    def untagged(self, data: Any, walk: Walk) -> Any:
        """Remove the tag that a writer without this annotation added."""
        return (
            data["value"]
            if walk.tags and ":" in (tag := tag_of(data) or "") and self.is_own_tag(tag)
            else data
        )


class CustomNode(RegisteredNode):
    def dump_content(self, value: Any, content: Any, walk: Walk, depth: int) -> Any:
        data = super().dump_content(value, content, walk, depth)
        comparable = self.cls.__eq__ is not object.__eq__  # type: ignore[comparison-overlap]
        if not walk.canonical and (comparable or type(value) is not self.cls):
            test_walk = walk.trial()
            back = self.load(data, test_walk, depth)
            same = _equal(back, value) if comparable else type(back) is type(value)
            if not same and not test_walk.pending:
                raise Mismatch(f"would not come back equal from the codec for {self.name}")
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        pending = len(walk.pending)
        content = self.stored_form.load(self.untagged(data, walk), walk, depth)
        if len(walk.pending) > pending:
            return Placeholder(self, content)
        try:
            return self.registration.load(content)
        except Exception as error:
            raise Mismatch(f"made the load for {self.name} raise {type(error).__name__}") from None


class FileNode(CustomNode):
    """Lists each `File` that it dumps or loads, because JSON does not tell one from a dict."""

    def dump_content(self, value: Any, content: Any, walk: Walk, depth: int) -> Any:
        data = super().dump_content(value, content, walk, depth)
        walk.file_ids.append(value.id)
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        file = super().load(data, walk, depth)
        walk.file_ids.append(file.id)
        return file


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (TypeError, ValueError):  # arrays and data frames compare item by item
        return type(one) is type(other)


class PendingReference(NamedTuple):
    key: tuple["ReferenceNode", bytes]
    id: Any
    subject: str


class ReferenceNode(RegisteredNode):
    """Decoding has two passes. The first checks the data and lists the ids. The second builds.

    The application's `load` runs between them. So it may be awaited, and its errors reach the
    caller unchanged.
    """

    def dump_content(self, value: Any, content: Any, walk: Walk, depth: int) -> Any:
        if content is None:
            raise Mismatch(f"is {self.expected} with no id yet; save or flush it first")
        return super().dump_content(value, content, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        data = self.untagged(data, walk)
        id_ = self.stored_form.load(data, walk, depth)
        key = (self, sorted_json(data))
        if walk.loaded is not None and key in walk.loaded:
            return walk.loaded[key]
        walk.pending.append(PendingReference(key, id_, walk.subject))
        return Placeholder(self, id_)


def fetch(references: Iterable[PendingReference]) -> dict[Any, Any]:
    loaded: dict[Any, Any] = {}
    for pending in references:
        if pending.key not in loaded:
            value = pending.key[0].registration.load(pending.id)
            if inspect.isawaitable(value):
                import asyncio

                value = asyncio.run(_awaited(value))
            loaded[pending.key] = _found(value, pending)
    return loaded


async def afetch(references: Iterable[PendingReference]) -> dict[Any, Any]:
    import asyncio

    loaded: dict[Any, Any] = {}
    for pending in references:
        if pending.key not in loaded:
            load = pending.key[0].registration.load
            if inspect.iscoroutinefunction(load):
                value = load(pending.id)
            else:  # a blocking query must not stall the other jobs on this loop
                value = await asyncio.to_thread(load, pending.id)
            loaded[pending.key] = _found(await _awaited(value), pending)
    return loaded


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _found(value: Any, pending: PendingReference) -> Any:
    if value is None:
        expected = pending.key[0].expected
        raise MissingReference(f"{pending.subject} refers to {expected} that no longer exists")
    return value

"""Nodes for the types that an application registers: codecs and references."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tarry._codec.annotations import Scope
from tarry._codec.containers import sorted_json
from tarry._codec.nodes import Mismatch, Node, Unloaded, Walk, a
from tarry._errors import TarryError


class MissingReference(TarryError, LookupError):
    """What an argument refers to no longer exists: its reference's `load` gave None."""


class Registration(NamedTuple):
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]
    scope: Scope  # in which to read load's annotation
    is_reference: bool
    is_file: bool


class Registered(Node):
    form: Node  # of what the registered dump gives; set afterwards, as it may mention this node

    def __init__(self, cls: type, registration: Registration) -> None:
        self.cls, self.types, self.registration = cls, (cls,), registration
        self.name, self.expected = cls.__name__, a(cls.__name__)

    @property
    def kinds(self) -> frozenset[type]:
        return self.form.kinds

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) is Unloaded and value.node is self:
            return self.form.dump(value.content, walk, depth)
        if not isinstance(value, self.cls):
            raise self.wrong_value(value)
        try:
            content = self.registration.dump(value)
        except Exception as error:
            raise Mismatch(f"made the dump for {self.name} raise {error!r:.200}") from error
        return self.dump_content(value, content, walk, depth)

    def dump_content(self, value: Any, content: Any, walk: Walk, depth: int) -> Any:
        try:
            return self.form.dump(content, walk, depth)
        except Mismatch as problem:
            raise Mismatch(
                f"is {self.expected} whose dump{''.join(problem.path)} {problem.complaint} "
                "(the type is that of load's parameter)"
            ) from None


class Custom(Registered):
    def dump_content(self, value: Any, content: Any, walk: Walk, depth: int) -> Any:
        data = super().dump_content(value, content, walk, depth)
        comparable = self.cls.__eq__ is not object.__eq__  # type: ignore[comparison-overlap]
        if not walk.canonical and (comparable or type(value) is not self.cls):
            trial = Walk()
            back = self.load(data, trial, depth)
            same = _equal(back, value) if comparable else type(back) is type(value)
            if not same and not trial.wanted:
                raise Mismatch(f"would not come back equal from the codec for {self.name}")
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        wanted = len(walk.wanted)
        content = self.form.load(data, walk, depth)
        if len(walk.wanted) > wanted:
            return Unloaded(self, content)
        try:
            return self.registration.load(content)
        except Exception as error:
            raise Mismatch(f"made the load for {self.name} raise {type(error).__name__}") from None


class FileNode(Custom):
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


class Wanted(NamedTuple):
    key: tuple["Reference", bytes]
    id: Any
    subject: str


class Reference(Registered):
    """Decoding takes two passes: one checks everything and lists the ids, one uses the objects.

    So the application's `load` runs outside any handler of ours, and may be awaited.
    """

    def dump_content(self, value: Any, content: Any, walk: Walk, depth: int) -> Any:
        if content is None:
            raise Mismatch(f"is {self.expected} with no id yet; save or flush it first")
        return super().dump_content(value, content, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        id_ = self.form.load(data, walk, depth)
        key = (self, sorted_json(data))
        if walk.loaded is not None and key in walk.loaded:
            return walk.loaded[key]
        walk.wanted.append(Wanted(key, id_, walk.subject))
        return Unloaded(self, id_)


def fetch(references: Iterable[Wanted]) -> dict[Any, Any]:
    loaded: dict[Any, Any] = {}
    for wanted in references:
        if wanted.key not in loaded:
            value = wanted.key[0].registration.load(wanted.id)
            if inspect.isawaitable(value):
                import asyncio

                value = asyncio.run(_awaited(value))
            loaded[wanted.key] = _found(value, wanted)
    return loaded


async def afetch(references: Iterable[Wanted]) -> dict[Any, Any]:
    import asyncio

    loaded: dict[Any, Any] = {}
    for wanted in references:
        if wanted.key not in loaded:
            load = wanted.key[0].registration.load
            if inspect.iscoroutinefunction(load):
                value = load(wanted.id)
            else:  # a blocking query must not stall the other jobs on this loop
                value = await asyncio.to_thread(load, wanted.id)
            loaded[wanted.key] = _found(await _awaited(value), wanted)
    return loaded


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _found(value: Any, wanted: Wanted) -> Any:
    if value is None:
        expected = wanted.key[0].expected
        raise MissingReference(f"{wanted.subject} refers to {expected} that no longer exists")
    return value

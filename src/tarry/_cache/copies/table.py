"""The table of the copies in one value. The value holds each copy's number in its place.

So an object that occurs twice comes back as one object, and cycles need no recursion.

The stored form is `MARK` and then lines of JSON: the header, the heads of all objects, their states
in one or more lines, and the value. The first release sees a miss, because the mark is not JSON.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec

from tarry._cache.address import digest
from tarry._cache.copies.copier import Copier, LazyQuery, NotLoaded
from tarry._cache.copies.kinds import CopyKinds
from tarry._errors import InvalidArgument

MARK = b"#copies\n"


class _StoredClass(msgspec.Struct, array_like=True):
    copier: str
    name: str
    schema: str


class _Header(msgspec.Struct, omit_defaults=True):
    classes: list[_StoredClass]
    objects: list[int]  # the place of each object's class in `classes`
    # Set if the value was stored without its annotation, which it did not fit: a hash of that.
    misfit: str = ""


_read_header = msgspec.json.Decoder(_Header).decode


def _schema(copier: Copier, cls: type) -> str:
    return digest(b"schema", repr(copier.schema(cls)).encode())[:16]


class CopyTable:
    """The copies of the value that is being encoded or decoded. `current` gives it to the nodes."""

    def __init__(self, kinds: CopyKinds) -> None:
        self.kinds = kinds
        self.objects: list[Any] = []
        self.copiers: list[Copier] = []
        self._numbers: dict[int, int] = {}
        self._by_class: dict[type, Copier | None] = {}

    def copier_for(self, cls: type) -> Copier | None:
        if cls not in self._by_class:
            self._by_class[cls] = self.kinds.copier_for(cls)
        return self._by_class[cls]

    def clear(self) -> None:
        self.objects, self.copiers, self._numbers = [], [], {}

    def add(self, value: Any, copier: Copier) -> int:
        number = self._numbers.setdefault(id(value), len(self.objects))
        if number == len(self.objects):
            self.objects.append(value)
            self.copiers.append(copier)
        return number

    def write(self, value: bytes, encode: Callable[[Any], bytes], misfit: str = "") -> bytes:
        """Join the encoded value and its copies. Raises `NotLoaded` if any is lazy."""
        heads: list[Any] = []
        lines = []
        while len(heads) < len(self.objects):  # encoding the states finds more objects
            states, lazy = [], list[LazyQuery]()
            for number in range(len(heads), len(self.objects)):
                try:
                    head, state = self.copiers[number].take_apart(self.objects[number])
                except NotLoaded as error:
                    lazy += error.queries
                else:
                    heads.append(head)
                    states.append(state)
            if lazy:
                raise NotLoaded(*lazy)
            lines.append(encode(states))
        header = msgspec.json.encode(self._header(misfit))
        return MARK + b"\n".join([header, encode(heads), *lines, value])

    def _header(self, misfit: str) -> _Header:
        header, places = _Header([], [], misfit), dict[type, int]()
        for value, copier in zip(self.objects, self.copiers, strict=True):
            if (cls := type(value)) not in places:
                places[cls] = len(places)
                name = self.kinds.remember(copier, cls)
                header.classes.append(_StoredClass(copier.name, name, _schema(copier, cls)))
            header.objects.append(places[cls])
        return header

    async def read(
        self, data: bytes, decode: Callable[[bytes], Awaitable[Any]], what: str
    ) -> tuple[bytes, str]:
        """Build the copies. Returns the encoded value, and the header's `misfit`."""
        with _errors_as_miss(what):
            first, head_line, *lines, value = data[len(MARK) :].split(b"\n")
            header = _read_header(first)
            classes = [self._find(it) for it in header.classes]
        heads = await decode(head_line)
        with _errors_as_miss(what):
            for place, head in zip(header.objects, heads, strict=True):
                copier, cls = classes[place]
                self.objects.append(copier.create(cls, head))
                self.copiers.append(copier)
        groups = [await decode(line) for line in lines]
        with _errors_as_miss(what):
            states = [state for group in groups for state in group]
            rows = list(zip(self.copiers, self.objects, states, strict=True))
            for copier, item, state in rows:
                copier.fill(item, state)
            for copier, item, state in reversed(rows):  # an object's relations come after it
                copier.finish(item, state)
        return value, header.misfit

    def _find(self, stored: _StoredClass) -> tuple[Copier, type]:
        copier, cls = self.kinds.find(stored.copier, stored.name)
        if _schema(copier, cls) != stored.schema:
            raise LookupError(f"{stored.name} has changed")
        return copier, cls


@contextmanager
def _errors_as_miss(what: str) -> Iterator[None]:
    """Building a copy runs the application's code. Any error must be a miss, and not a failure."""
    try:
        yield
    except Exception as error:
        problem = f"holds a copy that cannot be built again ({type(error).__name__})"
        raise InvalidArgument(f"{what} {problem}") from error


current: ContextVar[CopyTable] = ContextVar("tarry.cache.copies")

"""A cached value, to bytes and back. It differs from a job's result in that rows are copied."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tarry._cache.address import digest
from tarry._cache.copies import table
from tarry._cache.copies.copier import OnlyIdKnown
from tarry._cache.copies.kinds import CopyKinds
from tarry._cache.copies.table import MARK, CopyTable
from tarry._cache.io_backend import run_sync
from tarry._cache.warn_once import warn_once
from tarry._codec import Codec, ValueCodec, needs_format_2
from tarry._codec.annotations import AnnotationScope
from tarry._codec.nodes import Mismatch, Node, Walk, with_article
from tarry._errors import InvalidArgument, TarryError

_Decode = Callable[[ValueCodec, bytes], Awaitable[Any]]


class _CopyNode(Node):
    """Stores an object as its number in the current table."""

    _kinds = frozenset({int})

    def __init__(self, cls: type) -> None:
        self.cls, self.types = cls, (cls,)
        self.name, self.expected = cls.__name__, with_article(cls.__name__)

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        copies = table.current.get()
        copier = copies.copier_for(type(value)) if isinstance(value, self.cls) else None
        if copier is None:
            raise self.wrong_value(value)
        return copies.add(value, copier)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        objects = table.current.get().objects
        if type(data) is int and 0 <= data < len(objects) and isinstance(objects[data], self.cls):
            return objects[data]
        raise Mismatch(f"must be {self.expected}")


class _CopyExtension:
    """Tells the codec which classes are copied."""

    def __init__(self, kinds: CopyKinds) -> None:
        self._kinds = kinds
        self.has_copies = False
        self.reference: type | None = None  # a class that each hit will load

    def node_for(self, cls: type) -> Node | None:
        if cls is object:
            return _CopyNode(cls)
        if copier := self._kinds.copier_for(cls):
            self._kinds.remember(copier, cls)
            self.has_copies = True
            return _CopyNode(cls)
        if self._kinds.is_reference(cls):
            self.reference = cls
        return None


class CachedValueCodec:
    """A value with no copies has the bytes that `plain` gives it, which any release can share."""

    def __init__(self, types: Codec, annotation: Any, scope: AnnotationScope) -> None:
        self._kinds = kinds = CopyKinds(types)
        self._extension = extension = _CopyExtension(kinds)
        self.plain = ValueCodec(types, annotation, scope, is_result=True)
        self._typed = ValueCodec(types, annotation, scope, extension, is_result=True)
        self._untyped = ValueCodec(types, Any, scope, extension)
        self._annotation = annotation

    def encode(self, value: Any, what: str) -> bytes:
        """Raises `NotLoaded` if the value has lazy queries, which must run first."""
        copies = CopyTable(self._kinds)
        outer = table.current.set(copies)
        try:
            data = self._encode_with(copies, value, what)
        except (TarryError, OnlyIdKnown) as error:
            data = self._encode_ids(copies, error, value, what)
        finally:
            table.current.reset(outer)
        if cls := self._extension.reference:
            _warn_of_reference(what, cls, "its class has no __eq__, or is not plain Python")
        return data

    def _encode_with(self, copies: CopyTable, value: Any, what: str) -> bytes:
        def encode_parts(parts: Any) -> bytes:
            return self._untyped.encode(parts, f"{what} holds a row whose data", sys.maxsize)

        try:
            data = self._typed.encode(value, what, sys.maxsize)
        except InvalidArgument as misfit:
            # An annotation of rows is often loose, such as list[Doctor] for a queryset.
            with suppress(TarryError):
                copies.clear()
                data = self._untyped.encode(value, what, sys.maxsize)
                if copies.objects:
                    return copies.write(data, encode_parts, self._annotation_hash())
            raise misfit from None
        if not copies.objects:
            if not self._extension.has_copies:
                return data
            with suppress(TarryError):  # in a union, the tags depend on the other members
                return self.plain.encode(value, what, sys.maxsize)
        return copies.write(data, encode_parts)

    def _encode_ids(self, copies: CopyTable, error: Exception, value: Any, what: str) -> bytes:
        """Store references in place of copies that failed, or else raise `error`."""
        lost_data = isinstance(error, OnlyIdKnown)
        if lost_data:
            error = InvalidArgument(f"{what} {error}")
        if (
            copies.objects
            and (lost_data or all(copier.may_be_reference for copier in copies.copiers))
            and self._kinds.is_reference(cls := type(copies.objects[0]))
        ):
            with suppress(TarryError):
                data = self.plain.encode(value, what, sys.maxsize)
                _warn_of_reference(what, cls, str(error))
                return data
        raise error

    def _annotation_hash(self) -> str:
        return digest(b"annotation", repr(self._annotation).encode())[:16]

    def decode(self, data: bytes, what: str) -> Any:
        if not data.startswith(MARK):
            return self.plain.decode(data, what)

        async def decode(codec: ValueCodec, line: bytes) -> Any:
            return codec.decode(line, what)

        return run_sync(self._decode_copies(data, decode, what))

    async def adecode(self, data: bytes, what: str) -> Any:
        if not data.startswith(MARK):
            return await self.plain.adecode(data, what)
        return await self._decode_copies(data, lambda codec, line: codec.adecode(line, what), what)

    def native_for(self, data: bytes) -> Callable[[bytes], Any] | None:
        """msgspec's own decoder, if that is all which `decode` would run for these bytes."""
        with suppress(Exception):
            if native := self.plain._compile("").native:
                native(data)
                return None if needs_format_2(data) else native
        return None

    async def _decode_copies(self, data: bytes, decode: _Decode, what: str) -> Any:
        self._typed._compile(what)  # compiling the annotation makes its local classes known
        copies = CopyTable(self._kinds)
        outer = table.current.set(copies)
        try:
            value, misfit = await copies.read(data, partial(decode, self._untyped), what)
            if misfit and misfit != self._annotation_hash():
                raise InvalidArgument(f"{what} was stored under another annotation")
            return await decode(self._untyped if misfit else self._typed, value)
        finally:
            table.current.reset(outer)


def _warn_of_reference(what: str, cls: type, reason: str) -> None:
    warn_once(
        ("reference", what),
        f"{what} holds {with_article(cls.__name__)} that the cache cannot copy, so each hit loads "
        f"it by its id ({reason})",
    )

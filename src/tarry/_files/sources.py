"""Reading the source that was given to `save`, in parts of a limited size."""

import inspect
import io
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Any, Protocol

from tarry._errors import InvalidArgument
from tarry._files.file import CHUNK

Bytes = bytes | bytearray | memoryview
# Only these streams are measured. To seek to its end, a decompressing stream must read everything.
_MEASURABLE = (io.BytesIO, io.FileIO, io.BufferedReader, io.BufferedRandom, SpooledTemporaryFile)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class AsyncReadable(Protocol):
    def read(self, size: int, /) -> Awaitable[bytes]: ...


Source = Readable | Bytes | Iterable[bytes]
AsyncSource = Source | AsyncReadable | AsyncIterable[bytes]


def known_size(source: object) -> int:
    """Return the number of bytes left to read, or 0 if that is not known before reading."""
    if isinstance(source, Bytes):
        return memoryview(source).nbytes
    if not (isinstance(source, _MEASURABLE) and source.seekable()):
        return 0
    start = source.tell()
    end = source.seek(0, io.SEEK_END)
    source.seek(start)
    return end - start


def is_async(source: object) -> bool:
    read = getattr(source, "read", None)
    return inspect.iscoroutinefunction(read) if read else isinstance(source, AsyncIterable)


def parts(source: Any) -> Iterator[memoryview]:
    if is_async(source):
        raise InvalidArgument(f"this {type(source).__name__} is async: use `await asave(...)`")
    if hasattr(source, "read"):
        while part := _as_view(source.read(CHUNK)):
            yield part
    elif isinstance(source, Iterable) and not isinstance(source, Bytes | str):
        yield from map(_as_view, source)
    else:
        yield _as_view(source)


async def aparts(source: Any) -> AsyncIterator[memoryview]:
    if hasattr(source, "read"):
        while part := _as_view(await source.read(CHUNK)):
            yield part
    else:
        async for item in source:
            yield _as_view(item)


def _as_view(part: object) -> memoryview:
    if not isinstance(part, Bytes):
        raise InvalidArgument(
            f"a file is saved from bytes, not {type(part).__name__}: "
            "encode text, or open a path with 'rb'"
        )
    return memoryview(part).cast("B")

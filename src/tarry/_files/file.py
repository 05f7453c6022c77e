"""A stored file as an argument, a step's value or a result."""

import io
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, Literal, Self, overload

from tarry._core.offload import Offload
from tarry._errors import InvalidArgument

CHUNK = 1 << 20


@dataclass(frozen=True)
class File:
    """Made by `app.files.save`. `name` is only a label: it is never used as a path."""

    id: str
    name: str
    size: int
    _connect: Callable[[], Callable[[int], bytes]] = field(repr=False, compare=False)
    _offload: Offload = field(repr=False, compare=False)

    @overload
    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]: ...
    @overload
    def open(
        self, mode: Literal["r"], *, encoding: str = "utf-8-sig", newline: str | None = None
    ) -> IO[str]: ...
    def open(
        self, mode: str = "rb", *, encoding: str = "utf-8-sig", newline: str | None = None
    ) -> IO[Any]:
        """A seekable stream that holds one chunk in memory at a time.

        Text is UTF-8 by default, without the byte order mark that spreadsheets put first.
        """
        if mode not in ("rb", "r"):
            raise InvalidArgument(f"a File opens only for reading, as 'rb' or 'r', not {mode!r}")
        stream = io.BufferedReader(_Reader(self.size, self._connect()))
        return stream if mode == "rb" else io.TextIOWrapper(stream, encoding, newline=newline)

    def chunks(self) -> Iterator[bytes]:
        """The content in parts of up to 1 MiB."""
        yield from map(self._connect(), range(-(-self.size // CHUNK)))

    async def achunks(self) -> AsyncIterator[bytes]:
        """Like `chunks`, without blocking the event loop."""
        chunks = self.chunks()
        while chunk := await self._offload(next, chunks, b""):
            yield chunk

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> dict[str, Any]:
        return {"type": "is-instance", "cls": cls}  # so that it can be a field of a model

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is immutable, and a copy would take the app along


class _Reader(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._position, self._index, self._chunk = 0, -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        index, start = divmod(self._position, CHUNK)
        if index != self._index:
            self._chunk, self._index = self._fetch(index), index
        part = memoryview(self._chunk)[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

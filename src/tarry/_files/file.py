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
    """A stored file, from `app.files.save`. Use it as an argument, a step's value or a result.

    The file is deleted when the last job that refers to it is pruned.

    Attributes:
        id: The file's unique id.
        name: A label. tarry never uses it as a path.
        size: The length of the content in bytes.

    Example:
        @app.task
        def count_lines(upload: tarry.File) -> int:
            with upload.open("r") as text:
                return sum(1 for _ in text)
    """

    id: str
    name: str
    size: int
    _open_chunks: Callable[[], Callable[[int], bytes]] = field(repr=False, compare=False)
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
        """Open the file for reading. The stream is seekable, and keeps about 1 MiB in memory.

        Args:
            mode: "rb" for bytes or "r" for text.
            encoding: For text. The default is UTF-8, with or without a byte order mark.
            newline: For text, as in the built-in `open`.

        Raises:
            FileGone: The file has been deleted.
            InvalidArgument: The mode is not "rb" or "r".
        """
        if mode not in ("rb", "r"):
            raise InvalidArgument(f"a File opens only for reading, as 'rb' or 'r', not {mode!r}")
        stream = io.BufferedReader(_ChunkReader(self.size, self._open_chunks()))
        return stream if mode == "rb" else io.TextIOWrapper(stream, encoding, newline=newline)

    def chunks(self) -> Iterator[bytes]:
        """Yield the content in parts of up to 1 MiB.

        Raises:
            FileGone: The file has been deleted.
        """
        yield from map(self._open_chunks(), range(-(-self.size // CHUNK)))

    async def achunks(self) -> AsyncIterator[bytes]:
        """The async form of `chunks`. It does not block the event loop."""
        chunks = self.chunks()
        while chunk := await self._offload(next, chunks, b""):
            yield chunk

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> dict[str, Any]:
        return {"type": "is-instance", "cls": cls}  # so that it can be a field of a model

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is immutable, and a deep copy would copy the app too


class _ChunkReader(io.RawIOBase):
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

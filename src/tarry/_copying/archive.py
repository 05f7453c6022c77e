"""An export: lines of JSON, compressed with gzip.

The first line is a header. Each later one holds a record or a job, in the order of a reading. The
last has the counts, and a SHA-256 of all the lines before it. All of this is stored format.
"""

import contextlib
import gzip
import hashlib
import io
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

import msgspec

from tarry._copying.contents import Item, Tally
from tarry._copying.ledger import name_of
from tarry._errors import InvalidArgument
from tarry._stores.contract import JobRow, Record

VERSION = 1
_LONGEST_HEADER, _LONGEST_LINE = 1 << 16, 64 << 20
_BUFFER = 1 << 18
_DAMAGE = (gzip.BadGzipFile, zlib.error, ValueError, RecursionError)


class ExportVersion(msgspec.Struct):
    format: Literal["tarry export"]
    version: int


class ExportHeader(ExportVersion):
    move: str
    source: str
    as_of: float


class ExportEnd(msgspec.Struct):
    tally: Tally
    sha256: str
    awaits_more: bool  # it is a move, and producers were still using the source


class _ExportLine(msgspec.Struct, omit_defaults=True, gc=False):
    record: Record | None = None
    job: JobRow | None = None
    end: ExportEnd | None = None


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_ExportLine).decode


class ArchiveWriter:
    """The file gets its name only when it is complete."""

    def __init__(self, path: Path, header: ExportHeader) -> None:
        self._path = path
        fd, self._temporary = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
        self._file = os.fdopen(fd, "wb")
        self._lines = io.BufferedWriter(gzip.GzipFile("", "wb", 3, self._file, 0), _BUFFER)
        self._hash = hashlib.sha256()
        self._write(header)

    def _write(self, value: object) -> None:
        line = _encode(value) + b"\n"
        self._hash.update(line)
        self._lines.write(line)

    def write(self, items: Iterable[Item]) -> None:
        for item in items:
            self._write(_ExportLine(item) if isinstance(item, Record) else _ExportLine(job=item))

    def finish(self, tally: Tally, awaits_more: bool) -> None:
        self._write(_ExportLine(end=ExportEnd(tally, self._hash.hexdigest(), awaits_more)))
        self._lines.close()
        self._file.flush()
        os.fsync(self._file)
        self._file.close()
        os.replace(self._temporary, self._path)

    def close(self) -> None:
        for release in (self._lines.close, self._file.close, lambda: os.unlink(self._temporary)):
            with contextlib.suppress(OSError):
                release()


class ArchiveReader:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        if not file.seekable():
            raise InvalidArgument(f"{name} must be a file, because it is checked before it is used")
        try:
            line = self._from_start().readline(_LONGEST_HEADER)
            if (version := msgspec.json.decode(line, type=ExportVersion).version) <= VERSION:
                self.header = msgspec.json.decode(line, type=ExportHeader)
        except EOFError:
            raise self._truncated() from None
        except _DAMAGE:
            raise InvalidArgument(
                f"{name} is not a file from `tarry export`, or its start is damaged"
            ) from None
        if version > VERSION:
            raise InvalidArgument(f"{name} was written by a later release. Upgrade tarry")
        self.end: ExportEnd | None = None  # known once `items` has ended

    def _truncated(self) -> InvalidArgument:
        return InvalidArgument(f"{self._name} is truncated. Export it again")

    def _from_start(self) -> IO[bytes]:
        self._file.seek(0)
        return io.BufferedReader(gzip.GzipFile(fileobj=self._file, mode="rb"), _BUFFER)

    def items(self) -> Iterator[Item]:
        """It may raise only after the last item, so read to the end before you trust any."""
        try:
            yield from self._items()
        except EOFError:
            raise self._truncated() from None
        except _DAMAGE as error:
            raise InvalidArgument(f"{self._name} is damaged: {error}. Export it again") from None

    def _items(self) -> Iterator[Item]:
        lines, previous = self._from_start(), ""
        digest = hashlib.sha256(lines.readline(_LONGEST_HEADER))
        while data := lines.readline(_LONGEST_LINE):
            line = _decode(data)
            if line.end:
                if line.end.sha256 != digest.hexdigest() or lines.read(1):
                    raise ValueError("its checksum is wrong")
                self.end = line.end
                return
            digest.update(data)
            item = line.record or line.job
            if item is None or previous >= (previous := name_of(item)):
                raise ValueError("a line is empty or out of order")
            yield item
        raise EOFError

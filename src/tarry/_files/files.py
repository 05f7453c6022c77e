"""Saving files, reading them back, and deleting those that no job refers to."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import msgspec

from tarry._core import checks
from tarry._core.cipher import OVERHEAD
from tarry._core.ids import new_id
from tarry._errors import ConfigError, InvalidArgument, TooLarge
from tarry._files.file import CHUNK, File
from tarry._files.shelves import Shelf, StoreShelf, UrlShelf
from tarry._jobs.change import Change
from tarry._jobs.engine import Engine
from tarry._jobs.features.files import TIMER, Stored, gone, record_key
from tarry._jobs.timers import set_timer

_UNCLAIMED_FOR = 24 * 3600
_ERASE = "erase"


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Files:
    def __init__(self, engine: Engine, url: str | None, max_size: int) -> None:
        self._engine, self._core = engine, engine.core
        self._max_size = checks.whole(max_size, "max_file_size", 0)
        self._in_store = StoreShelf(engine.core)
        self._at_url = UrlShelf(url, engine.core.namespace) if url else None
        engine.core.codec.register(File, _dump, self._load)
        engine.timers.handlers[TIMER] = self._drop_unused
        engine.timers.handlers[_ERASE] = self._erase

    def save(self, source: Readable | bytes, name: str = "file") -> File:
        """Copy a binary stream from where it stands. A job must refer to it within 24 hours."""
        name = checks.name(name, "a file's name")
        stream = io.BytesIO(source) if isinstance(source, bytes | bytearray) else source
        if not hasattr(stream, "read"):
            raise InvalidArgument(
                f"save() takes a binary stream or bytes, not {type(source).__name__}"
            )
        if isinstance(stream, io.IOBase) and stream.seekable():
            start = stream.tell()
            self._check_size(name, stream.seek(0, io.SEEK_END) - start)
            stream.seek(start)
        file_id, size = new_id(), 0
        stored = Stored(external=self._at_url is not None, sealed=self._core.cipher.active)

        def announce(change: Change) -> None:  # first, so that a crash midway leaves no orphan
            change.store(record_key(file_id), stored)
            set_timer(change, TIMER, file_id, change.now + _UNCLAIMED_FOR)

        def chunks() -> Iterator[bytes]:
            nonlocal size
            while chunk := _read_chunk(stream):
                size += len(chunk)
                self._check_size(name, size)
                yield self._core.cipher.seal(chunk)

        self._engine.change(announce)
        try:
            self._shelf(stored.external).write(file_id, chunks())
        except (TooLarge, InvalidArgument):
            self._drop_unused([file_id])
            raise
        return File(file_id, name, size, self._connect, self._core.offload)

    async def asave(self, source: Readable | bytes, name: str = "file") -> File:
        import asyncio

        # Not on the store's few threads, which long uploads would use up.
        return await asyncio.to_thread(self.save, source, name)

    def _check_size(self, name: str, size: int) -> None:
        if size > self._max_size:
            raise TooLarge(f"file {name!r} is over max_file_size, {self._max_size:,} bytes")

    def _shelf(self, external: bool) -> Shelf:
        if not external:
            return self._in_store
        if self._at_url is None:
            raise ConfigError("this file lies outside the store, but the app has no files= URL")
        return self._at_url

    def _load(self, value: Any) -> File:
        file_id, name, size = msgspec.convert(
            [value["$file"], value["name"], value["size"]], tuple[str, str, int]
        )
        return File(file_id, name, size, self._connect, self._core.offload)

    def _connect(self, file_id: str) -> Callable[[int], bytes]:
        key = record_key(file_id)
        data = self._core.store.read([key]).get(key)
        if data is None:
            raise gone(file_id)
        return partial(self._fetch, file_id, msgspec.json.decode(data, type=Stored))

    def _fetch(self, file_id: str, stored: Stored, index: int) -> bytes:
        chunk = self._shelf(stored.external).read(file_id, index, CHUNK + OVERHEAD * stored.sealed)
        if not chunk:
            raise gone(file_id)
        return self._core.cipher.open(chunk) if stored.sealed else chunk

    def _drop_unused(self, file_ids: list[str]) -> None:
        def decide(change: Change) -> None:
            for file_id in file_ids:
                stored = change.load(record_key(file_id), Stored)
                if stored and not stored.jobs:
                    # From here no job can take it up, so its bytes can go at leisure.
                    change.store(record_key(file_id), None)
                    set_timer(change, _ERASE, f"{stored.external:d}{file_id}")

        self._engine.change(decide, records=map(record_key, file_ids))

    def _erase(self, subjects: list[str]) -> None:
        for subject in subjects:
            self._shelf(subject[0] == "1").delete(subject[1:])


def _dump(file: File) -> dict[str, Any]:
    return {"$file": file.id, "name": file.name, "size": file.size}


def _read_chunk(stream: Readable) -> bytes:
    """A full chunk unless the stream has ended: sockets and pipes give less than is asked."""
    chunk = bytearray()
    while len(chunk) < CHUNK and (part := stream.read(CHUNK - len(chunk))):
        if not isinstance(part, bytes | bytearray):
            if hasattr(part, "close"):
                part.close()
            raise InvalidArgument(
                "save() needs a blocking binary stream: open the file with 'rb', "
                "or pass an async upload's .file"
            )
        chunk += part
    return bytes(chunk)

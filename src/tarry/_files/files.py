"""Saving files, reading them back, and deleting those that no job refers to."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from tarry._core import checks
from tarry._core.cipher import OVERHEAD
from tarry._core.ids import new_id
from tarry._errors import ConfigError, FileGone, StoreUnavailable, TooLarge
from tarry._files import sources
from tarry._files.file import CHUNK, File
from tarry._files.shelves import Shelf, StoreShelf, UrlShelf, Writer
from tarry._jobs.change import Change
from tarry._jobs.engine import Engine
from tarry._jobs.features.files import TIMER, Stored, gone, record_key
from tarry._jobs.timers import set_timer

log = logging.getLogger("tarry")

_UNCLAIMED_FOR = 24 * 3600
_ERASE = "erase"
_ERASE_AGAIN_IN = 600


class Files:
    def __init__(self, engine: Engine, url: str | None, max_size: int) -> None:
        self._engine, self._core = engine, engine.core
        self._max_size = checks.whole(max_size, "max_file_size", 0)
        self._in_store = StoreShelf(engine.core)
        self._at_url = UrlShelf(url, engine.core.namespace) if url else None
        engine.core.codec.register_file(File, _dump, self._load)
        engine.timers.handlers[TIMER] = self._drop_unused
        engine.timers.handlers[_ERASE] = self._erase

    def save(self, source: sources.Source, name: str | None = None) -> File:
        """Copy bytes, an iterable of them, or a binary stream from where it stands.

        A job must refer to the file within 24 hours.
        """
        upload = _Upload(self, name)
        upload.check_size(sources.known_size(source))
        try:
            for part in sources.parts(source):
                upload.add(part)
            return upload.finish()
        except Exception as error:
            upload.discard(error)
            raise

    async def asave(self, source: sources.AsyncSource, name: str | None = None) -> File:
        """Like `save`, and also from an async stream or an async iterable."""
        # Not on the store's few threads, which long uploads would use up.
        from asyncio import to_thread

        if not sources.is_async(source):
            return await to_thread(self.save, source, name)  # type: ignore[arg-type]
        upload = _Upload(self, name)
        try:
            async for part in sources.aparts(source):
                if upload.has_room_for(part):
                    upload.add(part)
                else:
                    await to_thread(upload.add, part)
            return await to_thread(upload.finish)
        except Exception as error:
            await to_thread(upload.discard, error)
            raise

    def _create(self, file_id: str) -> Writer:
        external = self._at_url is not None and not self._core.stand_in

        def announce(change: Change) -> None:  # first, so that a crash midway leaves no orphan
            stored = Stored(external=external, sealed=self._core.cipher.active)
            change.store(record_key(file_id), stored)
            set_timer(change, TIMER, file_id, change.now + _UNCLAIMED_FOR)

        self._engine.change(announce)
        return self._shelf(external).create(file_id)

    def _shelf(self, external: bool) -> Shelf:
        if not external:
            return self._in_store
        if self._at_url is None:
            raise ConfigError("this file lies outside the store, but the app has no files= URL")
        return self._at_url

    def _load(self, value: Any) -> File:
        file_id, name, size = msgspec.convert(
            [value["$file"], value["name"], value["size"]], tuple[UUID, str, int]
        )
        return self._file(str(file_id), name, size)

    def _file(self, file_id: str, name: str, size: int) -> File:
        return File(file_id, name, size, partial(self._connect, file_id, size), self._core.offload)

    def _connect(self, file_id: str, size: int) -> Callable[[int], bytes]:
        key = record_key(file_id)
        data = self._core.store.read([key]).get(key)
        if data is None:
            raise gone(file_id)
        return partial(self._fetch, file_id, size, msgspec.json.decode(data, type=Stored))

    def _fetch(self, file_id: str, size: int, stored: Stored, index: int) -> bytes:
        chunk = self._shelf(stored.external).read(file_id, index, CHUNK + OVERHEAD * stored.sealed)
        if chunk and stored.sealed:
            chunk = self._core.cipher.open(chunk, _place(file_id, index))
        if not chunk or len(chunk) != min(CHUNK, size - index * CHUNK):
            raise FileGone(f"the content of file {file_id} has been deleted or cut short")
        return chunk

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
        for index, subject in enumerate(subjects):
            try:
                self._shelf(subject[0] == "1").delete(subject[1:])
            except StoreUnavailable:
                raise
            except Exception as error:  # raised, it would hold up the timers of every feature
                log.warning("File %s could not be deleted yet: %s", subject[1:], error)
                self._engine.change(partial(_erase_later, subjects[index:]))
                return


def _erase_later(subjects: list[str], change: Change) -> None:
    # The one that failed goes last, so that it cannot keep the others for good.
    set_timer(change, _ERASE, subjects[0], change.now + _ERASE_AGAIN_IN + 1)
    for subject in subjects[1:]:
        set_timer(change, _ERASE, subject, change.now + _ERASE_AGAIN_IN)


class _Upload:
    """Gathers parts of any size into chunks. Nothing is stored until the first is full."""

    def __init__(self, files: Files, name: str | None) -> None:
        self._files, self._id = files, new_id()
        self._name = checks.name(name or "file", "a file's name")
        self._size, self._chunks, self._pending = 0, 0, bytearray()
        self._writer: Writer | None = None

    def check_size(self, size: int) -> None:
        if size > (limit := self._files._max_size):
            raise TooLarge(f"file {self._name!r} is over max_file_size, {limit:,} bytes")

    def has_room_for(self, part: memoryview) -> bool:
        return len(self._pending) + len(part) < CHUNK

    def add(self, part: memoryview) -> None:
        self._size += len(part)
        self.check_size(self._size)
        while not self.has_room_for(part):
            room = CHUNK - len(self._pending)
            self._pending += part[:room]
            part = part[room:]
            self._flush()
        self._pending += part

    def _flush(self) -> Writer:
        if self._writer is None:
            self._writer = self._files._create(self._id)
        if self._pending:
            place = _place(self._id, self._chunks)
            self._writer.write(self._files._core.cipher.seal(bytes(self._pending), place))
            self._chunks += 1
            self._pending.clear()
        return self._writer

    def finish(self) -> File:
        self._flush().close()
        return self._files._file(self._id, self._name, self._size)

    def discard(self, cause: Exception) -> None:
        """Free the space now if that is possible. If not, the file's timer does."""
        if self._writer is not None and not isinstance(cause, StoreUnavailable):
            with suppress(Exception):  # the cause is the error to tell
                self._writer.close()
                self._files._drop_unused([self._id])


def _place(file_id: str, index: int) -> bytes:
    return f"{file_id}/{index}".encode()


def _dump(file: File) -> dict[str, Any]:
    return {"$file": file.id, "name": file.name, "size": file.size}

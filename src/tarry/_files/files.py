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
from tarry._files.expiry import ERASE_TIMER, UNUSED_FOR, FileExpiry
from tarry._files.file import CHUNK, File
from tarry._files.storage import BlobStorage, ChunkWriter, RecordStorage, UrlStorage
from tarry._jobs.features.file_refs import TIMER, FileRecord, gone, record_key
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction

log = logging.getLogger("tarry")

_ERASE_AGAIN_IN = 600


class Files:
    """An app's file storage, at `app.files`. Use it to pass uploads and large results to jobs.

    Example:
        upload = app.files.save(request.files["report"].stream, name="report.csv")
        import_report.enqueue(upload)
    """

    def __init__(self, engine: Engine, url: str | None, max_size: int) -> None:
        self._engine, self._core = engine, engine.core
        self._max_size = checks.whole(max_size, "max_file_size", 0)
        self._in_store = RecordStorage(engine.core)
        self._at_url = UrlStorage(url, engine.core.namespace) if url else None
        engine.core.codec.register_file(File, _dump, self._load)
        engine.timers.handlers[TIMER] = self._delete_unused
        engine.timers.handlers[ERASE_TIMER] = self._erase
        engine.features.append(FileExpiry(engine))

    def save(self, source: sources.Source, name: str | None = None) -> File:
        """Copy content to where every worker can read it, and return a `File` for it.

        If no job refers to the file within 24 hours, it is deleted.

        Args:
            source: Bytes, an iterable of bytes, or a binary stream. A stream is read from its
                current position.
            name: A label of up to 255 bytes. The default is "file".

        Raises:
            TooLarge: The content is over the app's `max_file_size`. Nothing is kept.
            InvalidArgument: The source gives text instead of bytes, or is async.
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
        """The async form of `save`. It also takes an async stream or an async iterable."""
        # The store has only a few threads, and long uploads must not occupy them.
        from asyncio import to_thread

        if not sources.is_async(source):
            return await to_thread(self.save, source, name)  # type: ignore[arg-type]
        upload = _Upload(self, name)
        try:
            async for part in sources.aparts(source):
                if upload.fits_in_chunk(part):
                    upload.add(part)
                else:
                    await to_thread(upload.add, part)
            return await to_thread(upload.finish)
        except Exception as error:
            await to_thread(upload.discard, error)
            raise

    def _create(self, file_id: str) -> ChunkWriter:
        external = self._at_url is not None and not self._core.test_store

        def create_record(tx: JobTransaction) -> None:
            stored = FileRecord(external=external, encrypted=self._core.cipher.active)
            tx.save_record(record_key(file_id), stored)
            set_timer(tx, TIMER, file_id, tx.now + UNUSED_FOR)

        self._engine.transact(create_record)  # first, so that the timer cleans up after a crash
        return self._storage(external).create(file_id)

    def _storage(self, external: bool) -> BlobStorage:
        if not external:
            return self._in_store
        if self._at_url is None:
            raise ConfigError("this file is kept outside the store, but the app has no files= URL")
        return self._at_url

    def _load(self, value: Any) -> File:
        file_id, name, size = msgspec.convert(
            [value["$file"], value["name"], value["size"]], tuple[UUID, str, int]
        )
        return self._file(str(file_id), name, size)

    def _file(self, file_id: str, name: str, size: int) -> File:
        return File(
            file_id, name, size, partial(self._open_chunks, file_id, size), self._core.offload
        )

    def _open_chunks(self, file_id: str, size: int) -> Callable[[int], bytes]:
        key = record_key(file_id)
        data = self._core.store.read([key]).get(key)
        if data is None:
            raise gone(file_id)
        return partial(self._fetch, file_id, size, msgspec.json.decode(data, type=FileRecord))

    def _fetch(self, file_id: str, size: int, stored: FileRecord, index: int) -> bytes:
        chunk = self._storage(stored.external).read(
            file_id, index, CHUNK + OVERHEAD * stored.encrypted
        )
        if chunk and stored.encrypted:
            chunk = self._core.cipher.open(chunk, _chunk_label(file_id, index))
        if not chunk or len(chunk) != min(CHUNK, size - index * CHUNK):
            raise FileGone(f"the content of file {file_id} has been deleted or truncated")
        return chunk

    def _delete_unused(self, file_ids: list[str]) -> None:
        def decide(tx: JobTransaction) -> None:
            for file_id in file_ids:
                stored = tx.load_record(record_key(file_id), FileRecord)
                if stored and not stored.jobs:
                    # Without its record no job can refer to it, so its bytes can be deleted later.
                    tx.save_record(record_key(file_id), None)
                    set_timer(tx, ERASE_TIMER, f"{stored.external:d}{file_id}")

        self._engine.transact(decide, records=map(record_key, file_ids), wait=False)

    def _erase(self, subjects: list[str]) -> None:
        for index, subject in enumerate(subjects):
            try:
                self._storage(subject[0] == "1").delete(subject[1:])
            except StoreUnavailable:
                raise
            except Exception as error:  # the storage may be down for long, so wait before a retry
                log.warning("File %s could not be deleted yet: %s", subject[1:], error)
                self._engine.transact(partial(_erase_later, subjects[index:]))
                return


def _erase_later(subjects: list[str], tx: JobTransaction) -> None:
    # The file that failed is tried last, so that it cannot block the others forever.
    set_timer(tx, ERASE_TIMER, subjects[0], tx.now + _ERASE_AGAIN_IN + 1)
    for subject in subjects[1:]:
        set_timer(tx, ERASE_TIMER, subject, tx.now + _ERASE_AGAIN_IN)


class _Upload:
    """Collects parts of any size into chunks. Nothing is stored until the first chunk is full."""

    def __init__(self, files: Files, name: str | None) -> None:
        self._files, self._id = files, new_id()
        self._name = checks.name(name or "file", "a file's name")
        self._size, self._chunks, self._pending = 0, 0, bytearray()
        self._writer: ChunkWriter | None = None

    def check_size(self, size: int) -> None:
        if size > (limit := self._files._max_size):
            raise TooLarge(f"file {self._name!r} is over max_file_size, {limit:,} bytes")

    def fits_in_chunk(self, part: memoryview) -> bool:
        return len(self._pending) + len(part) < CHUNK

    def add(self, part: memoryview) -> None:
        self._size += len(part)
        self.check_size(self._size)
        while not self.fits_in_chunk(part):
            free = CHUNK - len(self._pending)
            self._pending += part[:free]
            part = part[free:]
            self._flush()
        self._pending += part

    def _flush(self) -> ChunkWriter:
        if self._writer is None:
            self._writer = self._files._create(self._id)
        if self._pending:
            label = _chunk_label(self._id, self._chunks)
            self._writer.write(self._files._core.cipher.seal(bytes(self._pending), label))
            self._chunks += 1
            self._pending.clear()
        return self._writer

    def finish(self) -> File:
        self._flush().close()
        return self._files._file(self._id, self._name, self._size)

    def discard(self, cause: Exception) -> None:
        """Free the space now if that is possible. If not, the file's timer does."""
        if self._writer is not None and not isinstance(cause, StoreUnavailable):
            with suppress(Exception):  # the caller must see `cause`, not an error from here
                self._writer.close()
                self._files._delete_unused([self._id])


def _chunk_label(file_id: str, index: int) -> bytes:
    """Encryption ties each chunk to this label, so that chunks cannot be swapped."""
    return f"{file_id}/{index}".encode()


def _dump(file: File) -> dict[str, Any]:
    return {"$file": file.id, "name": file.name, "size": file.size}

"""Where the bytes of files are kept: in the store's records, or at an fsspec URL.

A file is a series of chunks, each encrypted separately. So any part can be read alone.
"""

import os
from functools import partial
from itertools import count
from typing import Any, Protocol

from tarry._core.core import Core
from tarry._core.paging import record_pages
from tarry._errors import ConfigError
from tarry._stores.contract import Store, Transaction


class ChunkWriter(Protocol):
    def write(self, chunk: bytes, /) -> object: ...

    def close(self) -> None: ...


class BlobStorage(Protocol):
    def create(self, file_id: str) -> ChunkWriter: ...

    def read(self, file_id: str, index: int, stored_size: int) -> bytes | None:
        """Return one chunk, or None if the file is gone. `stored_size` is that of a full chunk."""

    def delete(self, file_id: str) -> None: ...


class RecordStorage:
    def __init__(self, core: Core) -> None:
        self._core = core

    def create(self, file_id: str) -> ChunkWriter:
        return _RecordWriter(self._core.store, file_id)

    def read(self, file_id: str, index: int, stored_size: int) -> bytes | None:
        key = f"chunk/{file_id}/{index}"
        return self._core.store.read([key]).get(key)

    def delete(self, file_id: str) -> None:
        store = self._core.store
        for page in record_pages(store, f"chunk/{file_id}/", 32, values=False):
            store.transact(partial(_delete, [record.key for record in page]))


class _RecordWriter:
    def __init__(self, store: Store, file_id: str) -> None:
        self._store, self._keys = store, (f"chunk/{file_id}/{index}" for index in count())

    def write(self, chunk: bytes) -> None:
        self._store.transact(partial(Transaction.put, key=next(self._keys), value=chunk))

    def close(self) -> None:
        """Each chunk is committed as it is written."""


def _delete(keys: list[str], tx: Transaction) -> None:
    for key in keys:
        tx.delete(key)


class UrlStorage:
    def __init__(self, url: str, namespace: str) -> None:
        url = os.fspath(url).strip()
        # Make a relative folder absolute now, so that a later chdir does not change it.
        self._url = url if ":" in url else os.path.abspath(os.path.expanduser(url))
        self._namespace = namespace

    def _file_system_and_folder(self) -> tuple[Any, str]:
        """Not cached here, because fsspec's own cache is safe under threads and fork."""
        try:
            import fsspec
        except ImportError:
            raise ConfigError("files= needs tarry's extra [files]") from None
        try:
            system, root = fsspec.url_to_fs(self._url)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"files= cannot be used: {error}") from None
        return system, f"{root.rstrip('/')}/{self._namespace}"

    def create(self, file_id: str) -> ChunkWriter:
        system, folder = self._file_system_and_folder()
        system.makedirs(folder, exist_ok=True)
        writer: ChunkWriter = system.open(f"{folder}/{file_id}", "wb", block_size=5 << 20)
        return writer

    def read(self, file_id: str, index: int, stored_size: int) -> bytes | None:
        system, folder = self._file_system_and_folder()
        span = {"start": index * stored_size, "end": (index + 1) * stored_size}
        try:
            return bytes(system.cat_file(f"{folder}/{file_id}", **span))
        except FileNotFoundError:
            return None

    def delete(self, file_id: str) -> None:
        system, folder = self._file_system_and_folder()
        if system.exists(path := f"{folder}/{file_id}"):
            system.rm_file(path)

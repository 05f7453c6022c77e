"""Where the bytes of files lie: in the store's records, or at an fsspec URL.

A file is a series of chunks, each encrypted by itself, so that any part can be read alone.
"""

import os
from functools import partial
from itertools import count
from typing import Any, Protocol

from tarry._core.core import Core
from tarry._core.paging import record_pages
from tarry._errors import ConfigError
from tarry._stores.contract import Store, Transaction


class Writer(Protocol):
    def write(self, chunk: bytes, /) -> object: ...

    def close(self) -> None: ...


class Shelf(Protocol):
    def create(self, file_id: str) -> Writer: ...

    def read(self, file_id: str, index: int, stride: int) -> bytes | None:
        """One chunk, given the stored size of a full one. None if the file is gone."""

    def delete(self, file_id: str) -> None: ...


class StoreShelf:
    def __init__(self, core: Core) -> None:
        self._core = core

    def create(self, file_id: str) -> Writer:
        return _Records(self._core.store, file_id)

    def read(self, file_id: str, index: int, stride: int) -> bytes | None:
        key = f"chunk/{file_id}/{index}"
        return self._core.store.read([key]).get(key)

    def delete(self, file_id: str) -> None:
        store = self._core.store
        for page in record_pages(store, f"chunk/{file_id}/", 32, values=False):
            store.transact(partial(_delete, [record.key for record in page]))


class _Records:
    def __init__(self, store: Store, file_id: str) -> None:
        self._store, self._keys = store, (f"chunk/{file_id}/{index}" for index in count())

    def write(self, chunk: bytes) -> None:
        self._store.transact(partial(Transaction.put, key=next(self._keys), value=chunk))

    def close(self) -> None:
        """Each chunk is committed as it is written."""


def _delete(keys: list[str], tx: Transaction) -> None:
    for key in keys:
        tx.delete(key)


class UrlShelf:
    def __init__(self, url: str, namespace: str) -> None:
        url = os.fspath(url).strip()
        # A relative folder is fixed now, so that a later chdir cannot split the files over two.
        self._url = url if ":" in url else os.path.abspath(os.path.expanduser(url))
        self._namespace = namespace

    def _place(self) -> tuple[Any, str]:
        """Not kept: fsspec has a cache of its own, which knows about threads and fork."""
        try:
            import fsspec
        except ImportError:
            raise ConfigError("files= needs tarry's extra [files]") from None
        try:
            system, root = fsspec.url_to_fs(self._url)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"files= cannot be used: {error}") from None
        return system, f"{root.rstrip('/')}/{self._namespace}"

    def create(self, file_id: str) -> Writer:
        system, folder = self._place()
        system.makedirs(folder, exist_ok=True)
        writer: Writer = system.open(f"{folder}/{file_id}", "wb", block_size=5 << 20)
        return writer

    def read(self, file_id: str, index: int, stride: int) -> bytes | None:
        system, folder = self._place()
        span = {"start": index * stride, "end": (index + 1) * stride}
        try:
            return bytes(system.cat_file(f"{folder}/{file_id}", **span))
        except FileNotFoundError:
            return None

    def delete(self, file_id: str) -> None:
        system, folder = self._place()
        if system.exists(path := f"{folder}/{file_id}"):
            system.rm_file(path)

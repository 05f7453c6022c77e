"""Where the bytes of files lie: in the store's records, or at an fsspec URL.

A file is a series of chunks, each encrypted by itself, so that any part can be read alone.
"""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, Protocol

from tarry._core.core import Core
from tarry._core.paging import record_pages
from tarry._errors import ConfigError
from tarry._stores.contract import Transaction


class Shelf(Protocol):
    def write(self, file_id: str, chunks: Iterable[bytes]) -> None: ...

    def read(self, file_id: str, index: int, stride: int) -> bytes | None:
        """One chunk, given the stored size of a full one. None if the file is gone."""

    def delete(self, file_id: str) -> None: ...


class StoreShelf:
    def __init__(self, core: Core) -> None:
        self._core = core

    def write(self, file_id: str, chunks: Iterable[bytes]) -> None:
        for index, chunk in enumerate(chunks):
            key = f"chunk/{file_id}/{index}"
            self._core.store.transact(partial(Transaction.put, key=key, value=chunk))

    def read(self, file_id: str, index: int, stride: int) -> bytes | None:
        key = f"chunk/{file_id}/{index}"
        return self._core.store.read([key]).get(key)

    def delete(self, file_id: str) -> None:
        store = self._core.store
        for page in record_pages(store, f"chunk/{file_id}/", 32, values=False):
            store.transact(partial(_delete, [record.key for record in page]))


def _delete(keys: list[str], tx: Transaction) -> None:
    for key in keys:
        tx.delete(key)


class UrlShelf:
    def __init__(self, url: str, namespace: str) -> None:
        self._url, self._namespace = url, namespace

    @cached_property
    def _place(self) -> tuple[Any, str]:
        try:
            import fsspec
        except ImportError:
            raise ConfigError("files= needs tarry's extra [files]") from None
        try:
            system, root = fsspec.url_to_fs(self._url)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"files= cannot be used: {error}") from None
        return system, f"{root.rstrip('/')}/{self._namespace}"

    def write(self, file_id: str, chunks: Iterable[bytes]) -> None:
        system, folder = self._place
        system.makedirs(folder, exist_ok=True)
        with system.open(f"{folder}/{file_id}", "wb", block_size=5 << 20) as target:
            for chunk in chunks:
                target.write(chunk)

    def read(self, file_id: str, index: int, stride: int) -> bytes | None:
        system, folder = self._place
        try:
            return bytes(
                system.cat_file(f"{folder}/{file_id}", index * stride, (index + 1) * stride)
            )
        except FileNotFoundError:
            return None

    def delete(self, file_id: str) -> None:
        system, folder = self._place
        if system.exists(path := f"{folder}/{file_id}"):
            system.rm_file(path)

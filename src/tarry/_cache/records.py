"""Reading and writing the JSON records that the cache keeps in the store."""

from typing import TypeVar

import msgspec

from tarry._core.unknown_fields import encode_over
from tarry._stores.contract import Transaction

T = TypeVar("T")

encode = msgspec.json.Encoder().encode


def try_decode(data: bytes | None, kind: type[T]) -> T | None:
    """A record that cannot be read counts as absent, because the cache can work without it."""
    try:
        return msgspec.json.decode(data, type=kind) if data else None
    except (msgspec.DecodeError, UnicodeError):
        return None


def rewrite(tx: Transaction, key: str, value: msgspec.Struct, expires: float | None = None) -> None:
    """Store a changed record, and keep the fields that a later release added to it."""
    try:
        data = encode_over(tx.records.get(key), value)
    except (msgspec.DecodeError, UnicodeError):
        data = encode(value)
    tx.put(key, data, expires)

"""Parameters in PostgreSQL's binary format.

With psycopg's dumpers instead, `enqueue_many` takes about 40% more CPU time in the client.
"""

from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any

_HEADER = Struct("!5i").pack
_LENGTH = Struct("!i").pack
_FLOAT = Struct("!id").pack
_INTEGER = Struct("!iq").pack
_NULL = _LENGTH(-1)


def _bytes(value: bytes) -> bytes:
    return _LENGTH(len(value)) + value


def _text(value: str) -> bytes:
    data = value.encode()
    return _LENGTH(len(data)) + data


_ELEMENTS: dict[str, tuple[int, Callable[[Any], bytes]]] = {
    "bool": (16, lambda value: _bytes(b"\1" if value else b"\0")),
    "bytea": (17, _bytes),
    "int8": (20, lambda value: _INTEGER(8, value)),
    "text": (25, _text),
    "float8": (701, lambda value: _FLOAT(8, value)),
}


def dump(params: Sequence[Any], elements: list[str]) -> tuple[list[bytes | None], list[int]]:
    """The parameters' values, and their formats: 1 for binary, 0 for text."""
    values: list[bytes | None] = []
    formats = []
    for value, element in zip(params, elements, strict=True):
        if element:
            value = _array(value, element)
        binary = value is None or isinstance(value, bytes)
        values.append(value if binary else str(value).encode())
        formats.append(int(binary))
    return values, formats


def _array(values: list[Any], element: str) -> bytes:
    oid, encode = _ELEMENTS[element]
    first = values[0] if values else None
    if values and first == values[-1] and values.count(first) == len(values):
        body = (_NULL if first is None else encode(first)) * len(values)
    else:
        body = b"".join([_NULL if value is None else encode(value) for value in values])
    return _HEADER(1, 1, oid, len(values), 1) + body

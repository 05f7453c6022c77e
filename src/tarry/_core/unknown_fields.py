"""Keeping the stored fields that a later release added, when this release rewrites the value.

Only fields at the top level of a JSON object are kept, so later releases must add theirs there.
"""

from functools import cache

import msgspec

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode


def unknown_fields(stored: bytes | None, kind: type[msgspec.Struct]) -> dict[str, msgspec.Raw]:
    """The fields of a stored JSON object that `kind` does not declare."""
    if not stored:
        return {}
    fields, declared = _decode_fields(stored), _declared(kind)
    unknown = fields.keys() - declared
    return {name: fields[name] for name in sorted(unknown)} if unknown else {}


@cache
def _declared(kind: type[msgspec.Struct]) -> frozenset[str]:
    return frozenset(kind.__struct_encode_fields__)


def encode_over(stored: bytes | None, value: msgspec.Struct) -> bytes:
    """Encode `value` to replace `stored`, with the fields of `stored` that it does not declare."""
    data = _encode(value)
    if unknown := unknown_fields(stored, type(value)):
        return _encode(_decode_fields(data) | unknown)
    return data

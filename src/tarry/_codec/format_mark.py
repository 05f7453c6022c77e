"""The mark on JSON that holds a value which the first release cannot read (format 2).

Arguments are marked by a first key, `{"$format":2e999,"x":...}`, so they are still an object.
A single value is wrapped: `[{"$format":2e999},...]`.

The number is valid JSON, but too large for a float. So the first release never stored it, and no
user's value can look like it. That release also raises when it reads the number, so it does not
take the tags of format 2 for plain dicts.
"""

import msgspec

_ARGUMENTS_MARK = b'{"$format":2e999'
VALUE_MARK = b'[{"$format":2e999},'
_MARKS = (_ARGUMENTS_MARK, VALUE_MARK)


def needs_format_2(encoded: bytes) -> bool:
    """Whether encoded arguments, or one encoded value, cannot be read by the first release."""
    return encoded.startswith(_MARKS)


def mark_arguments(encoded: bytes) -> bytes:
    return _ARGUMENTS_MARK + (b"}" if encoded == b"{}" else b"," + encoded[1:])


def mark_value(encoded: bytes) -> bytes:
    return VALUE_MARK + encoded + b"]"


def as_arguments(parameter: str, value: bytes) -> bytes:
    """The encoded arguments that give one encoded value to a parameter."""
    encoded = b"{%b:%b}" % (msgspec.json.encode(parameter), without_mark(value))
    return mark_arguments(encoded) if needs_format_2(value) else encoded


def without_mark(encoded: bytes | msgspec.Raw) -> bytes:
    """Return JSON that any parser reads, for display. The codec needs the mark to decode."""
    encoded = bytes(encoded)
    if encoded.startswith(VALUE_MARK):
        return encoded[len(VALUE_MARK) : -1]
    if encoded.startswith(_ARGUMENTS_MARK):
        return b"{" + encoded[len(_ARGUMENTS_MARK) :].removeprefix(b",")
    return encoded

"""Telling a `File` in encoded JSON from a plain dict that looks like one.

A `File` is stored as `{"$file": id, ...}`. In any other object with that key and an id, the
encoder writes the dollar sign as a JSON escape. Every JSON parser reads the key as before, so
only a real file is found by a search of the bytes.
"""

import re
from collections.abc import Collection

FILE_KEY = b'"$file"'
_ESCAPED_KEY = rb'"\u0024file"'
_FILE_ID = re.compile(re.escape(FILE_KEY) + rb':"([0-9a-f-]{36})"')


def file_ids(encoded: bytes) -> list[str]:
    """Return the ids of the files in JSON that the codec wrote, each once."""
    return [file_id.decode() for file_id in dict.fromkeys(_FILE_ID.findall(encoded))]


def escape_non_files(encoded: bytes, real_ids: Collection[str]) -> bytes:
    """Return the same JSON value, written so that `file_ids` finds only `real_ids`."""

    def escape(match: re.Match[bytes]) -> bytes:
        is_real = match[1].decode() in real_ids
        return match[0] if is_real else match[0].replace(FILE_KEY, _ESCAPED_KEY)

    return _FILE_ID.sub(escape, encoded)


def unescape_keys(encoded: bytes) -> bytes:
    """Return the same JSON value with its keys as users wrote them, for display."""
    return encoded.replace(_ESCAPED_KEY, FILE_KEY)

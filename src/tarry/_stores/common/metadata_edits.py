"""Sending a checkpoint's metadata in a size that does not grow with the metadata."""

import hashlib
from typing import NamedTuple

from tarry._stores.contract import Checkpoint


class MetadataEdit(NamedTuple):
    digest: bytes  # of the expected metadata
    kept: int  # this many bytes at its start stay
    tail: bytes  # replaces the rest


def edit_of(checkpoint: Checkpoint, algorithm: str) -> MetadataEdit:
    old, new = checkpoint.expected, checkpoint.metadata
    size = min(len(old), len(new))
    # The highest bit that differs is in the first byte that differs.
    difference = int.from_bytes(old[:size]) ^ int.from_bytes(new[:size])
    kept = size - (difference.bit_length() + 7) // 8
    digest = hashlib.new(algorithm, old, usedforsecurity=False).digest()
    return MetadataEdit(digest, kept, new[kept:])

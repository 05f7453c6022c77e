"""Where a value lives in the store, and the names by which it can be invalidated."""

import re
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b

ENTRIES = "cache/entry/"
LEASES = "cache/lease/"
TAG_VERSIONS = "cache/stamp/"

_FAMILY = re.compile(r"[A-Za-z_][A-Za-z_.-]{0,39}:")


def digest(kind: bytes, data: bytes) -> str:
    return blake2b(data, digest_size=16, person=kind).hexdigest()


def key_name(key: str) -> str:
    return digest(b"key", key.encode(errors="surrogatepass"))


def tag_name(tag: str) -> str:
    return digest(b"tag", tag.encode(errors="surrogatepass"))


def family(key: str) -> str:
    """The group of a key in the report: "doctor:*" for "doctor:7"."""
    match = _FAMILY.match(key)
    return f"{match[0]}*" if match else "*"


@lru_cache(256)
def entry_prefix(name: str) -> str:
    """The prefix of the entries of one function, or of one family of keys."""
    return f"{ENTRIES}{digest(b'folder', name.encode())[:12]}/"


class CacheAddress:
    """The record keys of one cached value.

    `name` and `tags` are hashes. Carried values give a `variant` of a key's entry. A variant has
    the key as one more tag, so invalidating the key invalidates all its variants.

    `call_hash` separates two calls for which a key template gives the same text.
    """

    __slots__ = ("call_hash", "entry", "key", "lease", "name", "names", "records", "tags")

    def __init__(
        self,
        prefix: str,
        name: str,
        variant: bytes = b"",
        tags: Iterable[str] = (),
        call_hash: str = "",
    ) -> None:
        self.tags = tuple(map(tag_name, tags))
        if variant:
            self.tags += (name,)
            name = digest(b"variant", name.encode() + variant)
        self.name, self.call_hash = name, call_hash
        self.key = name + call_hash  # callers with the same key share a load
        self.names = (name, *self.tags)
        self.entry = prefix + name
        self.lease = LEASES + name
        self.records = (self.entry, self.lease, *map(TAG_VERSIONS.__add__, self.tags))

    def accepts(self, call_hash: str, names: Iterable[str]) -> bool:
        """Whether a value stored here answers this call, and can be invalidated by all its tags."""
        if call_hash and self.call_hash and call_hash != self.call_hash:
            return False
        return not self.tags or set(self.tags).issubset(names)

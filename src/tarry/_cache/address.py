"""Where a value lives in the store, and the names by which it can be invalidated."""

import re
from collections.abc import Iterable
from hashlib import blake2b

ENTRIES = "cache/entry/"
LEASES = "cache/lease/"
STAMPS = "cache/stamp/"

_FAMILY = re.compile(r"[A-Za-z_][A-Za-z_.-]{0,39}:")


def digest(kind: bytes, data: bytes) -> str:
    return blake2b(data, digest_size=16, person=kind).hexdigest()


def key_name(key: str) -> str:
    return digest(b"key", key.encode(errors="surrogatepass"))


def tag_name(tag: str) -> str:
    return digest(b"tag", tag.encode(errors="surrogatepass"))


def family(key: str) -> str:
    """What the report files a key under: "doctor:*" for "doctor:7"."""
    match = _FAMILY.match(key)
    return f"{match[0]}*" if match else "*"


def folder_of(name: str) -> str:
    """The prefix of the entries of one function, or of one family of keys."""
    return f"{ENTRIES}{digest(b'folder', name.encode())[:12]}/"


class Address:
    """`stamps` name the tags of the entry. Carried values make a variant of the key's entry,
    which has the key itself as one more tag.

    `call` tells apart two calls for which a key template gives the same text.
    """

    __slots__ = ("call", "entry", "key", "lease", "name", "names", "records", "stamps")

    def __init__(
        self, folder: str, name: str, variant: bytes = b"", tags: Iterable[str] = (), call: str = ""
    ) -> None:
        self.stamps = tuple(map(tag_name, tags))
        if variant:
            self.stamps += (name,)
            name = digest(b"variant", name.encode() + variant)
        self.name, self.call = name, call
        self.key = name + call  # of its flights
        self.names = (name, *self.stamps)
        self.entry = folder + name
        self.lease = LEASES + name
        self.records = (self.entry, self.lease, *map(STAMPS.__add__, self.stamps))

    def accepts(self, call: str, names: Iterable[str]) -> bool:
        """Whether a value stored here answers this call, and can be invalidated by all its tags."""
        if call and self.call and call != self.call:
            return False
        return not self.stamps or set(self.stamps).issubset(names)

"""A digest of each job and record, as it was when it was copied.

With it a later reading of the source finds what has changed there. It also tells a job that the
target has since pruned from one that it never got.

The target stores the ledger as numbered pages. A page is stored before its items are written, and
again when they have been. A command reads the pages into a temporary SQLite database.
"""

import hashlib
import sqlite3
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tarry._copying import marks
from tarry._copying.contents import Item
from tarry._stores.contract import JobRow, Record, State

PAGES = marks.PREFIX + "ledger/"
KEPT_FOR = 30 * 86400
# An item's name is one of these and then its key or id. So names sort as a reading yields them.
RECORD, JOB = "0", "1"
ABSENT = b""
DIGEST_BYTES = 8

_encode = msgspec.msgpack.Encoder().encode


def page_key(number: int) -> str:
    return f"{PAGES}{number:09d}"


def name_of(item: Item) -> str:
    return RECORD + item.key if isinstance(item, Record) else JOB + item.id


def digest_of_bytes(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()


def digest_of(item: Item) -> bytes:
    """A digest of its content, and then a record's expiry if it has one."""
    if isinstance(item, JobRow):
        # Either store makes a scheduled job ready by itself, as soon as anyone polls it.
        job = replace(item, state=State.READY) if item.state is State.SCHEDULED else item
        return digest_of_bytes(_encode(job))
    expiry = b"" if item.expires is None else struct.pack("!d", item.expires)
    return digest_of_bytes(item.value) + expiry


class LedgerPage(msgspec.Struct):
    names: list[str]
    digests: list[bytes]
    written: bool = False

    def dump(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self), 1)

    @classmethod
    def load(cls, data: bytes) -> "LedgerPage":
        return msgspec.json.decode(zlib.decompress(data), type=cls)


class Difference(NamedTuple):
    name: str
    item: Item | None  # None if the source no longer has it
    digest: bytes
    # What the target holds if nothing else has changed it. There are several after a write that
    # was interrupted, and none if no write was ever begun.
    copied: list[bytes]


class Ledger:
    def __init__(self) -> None:
        self._index = sqlite3.connect("", isolation_level=None)  # on disk, and deleted on close
        self._index.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE;"
            "CREATE TABLE copied (name TEXT PRIMARY KEY, digest BLOB, unsure TEXT) WITHOUT ROWID;"
            "BEGIN"
        )

    def add(self, page: LedgerPage) -> None:
        if page.written:
            text = "INSERT OR REPLACE INTO copied VALUES (?, ?, '')"
            self._index.executemany(text, zip(page.names, page.digests, strict=True))
        else:
            text = (
                "INSERT INTO copied VALUES (?, x'', ?) "
                "ON CONFLICT (name) DO UPDATE SET unsure = unsure || excluded.unsure"
            )
            unsure = [f",{digest.hex()}" for digest in page.digests]
            self._index.executemany(text, zip(page.names, unsure, strict=True))

    def entries(self, after: str = "") -> Iterator[tuple[str, list[bytes]]]:
        """Each name in order, with its `Difference.copied`. Earlier ones may be added meanwhile."""
        text = "SELECT * FROM copied WHERE name > ? ORDER BY name LIMIT 2000"
        while rows := self._index.execute(text, (after,)).fetchall():
            for name, digest, unsure in rows:
                if unsure:
                    yield name, [digest, *map(bytes.fromhex, unsure.split(",")[1:])]
                else:
                    yield name, [digest]
            after = rows[-1][0]

    def differences(self, items: Iterable[Item]) -> Iterator[Difference]:
        """Compare a whole reading of the source with what has been copied."""
        entries = self.entries()
        entry = next(entries, None)
        for item in items:
            name, copied = name_of(item), []
            while entry and entry[0] <= name:
                if entry[0] == name:
                    copied = entry[1]
                elif entry[1] != [ABSENT]:
                    yield Difference(entry[0], None, ABSENT, entry[1])
                entry = next(entries, None)
            if copied != [digest := digest_of(item)]:
                yield Difference(name, item, digest, copied)
        while entry:
            if entry[1] != [ABSENT]:
                yield Difference(entry[0], None, ABSENT, entry[1])
            entry = next(entries, None)

    def close(self) -> None:
        self._index.close()

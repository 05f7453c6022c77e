"""The cache's records, and each step that changes them.

An entry is valid while each of its tags has the version that it had when the load began.
Invalidating a tag deletes its version. So if the store loses a version, the result is only a miss.

Only the holder of an entry's lease may write the entry. Invalidating a key deletes the lease.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from tarry._cache.address import TAG_VERSIONS, CacheAddress
from tarry._cache.records import encode, rewrite, try_decode
from tarry._core.clock_steps import stepped_back_by
from tarry._core.ids import new_id
from tarry._stores.contract import Store, Transaction

LEASE_SECONDS = 4.0
_LONGEST_LOAD = 3600.0  # a new tag version lasts this much longer than its entry


class EntryHeader(msgspec.Struct, omit_defaults=True, gc=False):
    """The first line of an entry. The value follows, encrypted if the app has keys."""

    id: str
    fresh_until: float
    load_time: float = msgspec.field(default=0.0, name="took")
    tag_versions: dict[str, str] = msgspec.field(default_factory=dict, name="stamps")
    call_hash: str = msgspec.field(default="", name="call")
    written_at: float = 0.0  # 0 if an older release wrote the entry


class TagVersion(msgspec.Struct, gc=False):
    token: str
    expires: float


class LoadLease(msgspec.Struct, omit_defaults=True, gc=False):
    token: str
    tag_versions: dict[str, str] = msgspec.field(default_factory=dict, name="stamps")
    awaited: bool = False  # another process waits, and wants a notification at the end
    expires: float = 0.0


class LookupResult(NamedTuple):
    """What the store has at an address."""

    id: str  # the entry's id, even if the entry is invalid; empty if there is none
    header: EntryHeader | None  # None unless the entry is valid
    body: bytes
    tag_versions: dict[str, TagVersion]
    lease: LoadLease | None


class NewEntry(NamedTuple):
    """An entry to be written."""

    body: bytes
    ttl: float
    grace: float
    load_time: float


def _split(record: bytes | None) -> tuple[EntryHeader | None, bytes]:
    line, _, body = (record or b"").partition(b"\n")
    return try_decode(line, EntryHeader), body


def _read_versions(records: Mapping[str, bytes], names: Iterable[str]) -> dict[str, TagVersion]:
    return {
        name: it
        for name in names
        if (it := try_decode(records.get(TAG_VERSIONS + name), TagVersion))
    }


def _versions_match(tokens: Mapping[str, str], tag_versions: Mapping[str, TagVersion]) -> bool:
    return all(
        name in tag_versions and tag_versions[name].token == token for name, token in tokens.items()
    )


def lookup(store: Store, address: CacheAddress) -> LookupResult:
    names, records = address.tags, store.read(address.records)
    header, body = _split(records.get(address.entry))
    tag_versions = _read_versions(records, names) if names else {}
    lease = try_decode(records.get(address.lease), LoadLease)
    if header is None:
        return LookupResult("", None, b"", tag_versions, lease)
    valid = address.accepts(header.call_hash, header.tag_versions)
    if valid and header.tag_versions:
        # The entry's writer may have given it more tags than this reader knows of.
        if others := list(header.tag_versions.keys() - names):
            tag_versions |= _read_versions(
                store.read([TAG_VERSIONS + name for name in others]), others
            )
        valid = _versions_match(header.tag_versions, tag_versions)
    return LookupResult(header.id, header if valid else None, body, tag_versions, lease)


def tags_unchanged(store: Store, tokens: Mapping[str, str]) -> bool:
    """Whether none of these tags has been invalidated."""
    names = list(tokens)
    return not names or _versions_match(
        tokens, _read_versions(store.read([TAG_VERSIONS + n for n in names]), names)
    )


def acquire_lease(
    store: Store,
    address: CacheAddress,
    found: LookupResult,
    token: str,
    lifetime: float,
    now: float,
    force: bool,
) -> LoadLease | None:
    """Take the lease if it is free, and return the current lease, whoever holds it.

    Returns None if the entry has changed since it was `found`.
    """
    lifetime += _LONGEST_LOAD
    # Only tag versions that must be written are locked. Otherwise loads would queue on a popular
    # tag, and wait for a caller's transaction that invalidates it.
    expiring = [
        name
        for name in address.tags
        if name not in found.tag_versions or found.tag_versions[name].expires < now + 1.5 * lifetime
    ]
    seen_lease = found.lease
    common = (
        {n: it for n, it in seen_lease.tag_versions.items() if n in address.tags}
        if seen_lease
        else {}
    )
    outdated_token = (
        seen_lease.token if seen_lease and not _versions_match(common, found.tag_versions) else None
    )

    def decide(tx: Transaction) -> LoadLease | None:
        header, _ = _split(tx.records.get(address.entry))
        if not force and (header.id if header else "") != found.id:
            return None
        current = try_decode(tx.records.get(address.lease), LoadLease)
        if current and not force and current.token != outdated_token:
            # A waiter never extends the lease, because its holder may be dead.
            expires = current.expires - stepped_back_by(current.expires - LEASE_SECONDS, tx.now)
            if not current.awaited or expires < current.expires:
                current.awaited, current.expires = True, expires
                rewrite(tx, address.lease, current, expires)
            return current
        tokens = {
            name: found.tag_versions[name].token for name in address.tags if name not in expiring
        }
        lease = LoadLease(
            token,
            tokens | _extend_versions(tx, expiring, lifetime),
            bool(current and current.awaited),
            tx.now + LEASE_SECONDS,
        )
        tx.put(address.lease, encode(lease), lease.expires)
        return lease

    keys = [address.entry, address.lease, *(TAG_VERSIONS + name for name in expiring)]
    return store.transact(decide, records=keys)


def _extend_versions(tx: Transaction, names: list[str], lifetime: float) -> dict[str, str]:
    tag_versions = _read_versions(tx.records, names)
    for name in names:
        # A tag in repeated use lasts longer, which also makes it the last to be evicted.
        version = tag_versions.setdefault(name, TagVersion(new_id(), 0.0))
        version.expires = max(
            version.expires, tx.now + (2 * lifetime if version.expires else lifetime)
        )
        rewrite(tx, TAG_VERSIONS + name, version, version.expires)
    return {name: version.token for name, version in tag_versions.items()}


def owned_lease(tx: Transaction, key: str, token: str) -> LoadLease | None:
    lease = try_decode(tx.records.get(key), LoadLease)
    return lease if lease and lease.token == token else None


def renew(tx: Transaction, key: str, token: str) -> None:
    if lease := owned_lease(tx, key, token):
        lease.expires = tx.now + LEASE_SECONDS
        rewrite(tx, key, lease, lease.expires)


def release(tx: Transaction, key: str, token: str) -> LoadLease | None:
    if lease := owned_lease(tx, key, token):
        tx.delete(key)
    return lease


def write(
    tx: Transaction, address: CacheAddress, lease: LoadLease, new_entry: NewEntry | None
) -> None:
    """Store the entry. With None, delete the old entry, because it is known to be outdated."""
    if new_entry is None:
        tx.delete(address.entry)
        return
    header = EntryHeader(
        lease.token,
        tx.now + new_entry.ttl,
        new_entry.load_time,
        lease.tag_versions,
        address.call_hash,
        tx.now,
    )
    tx.put(
        address.entry,
        b"%b\n%b" % (encode(header), new_entry.body),
        header.fresh_until + new_entry.grace,
    )


def overwrite(tx: Transaction, address: CacheAddress, new_entry: NewEntry) -> None:
    """Store a value without a lease. A load that is running can then no longer store its value."""
    lifetime = new_entry.ttl + new_entry.grace + _LONGEST_LOAD
    tx.delete(address.lease)
    write(
        tx,
        address,
        LoadLease(new_id(), _extend_versions(tx, list(address.tags), lifetime)),
        new_entry,
    )

"""The cache's records, and each step that changes them.

An entry is valid while each of its tags still has the stamp that it had when the load began.
Invalidating a tag deletes its stamp, so a stamp that the store lost errs on the safe side.
An entry is written only by the holder of its lease, and invalidating a key deletes the lease.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec

from tarry._cache.address import STAMPS, Address
from tarry._core.ids import new_id
from tarry._stores.contract import Store, Transaction

T = TypeVar("T")

LEASE_SECONDS = 4.0
_LONGEST_LOAD = 3600.0  # by which a new stamp outlives the entry that it is made for


class Head(msgspec.Struct, omit_defaults=True, gc=False):
    """The first line of an entry. The value follows, encrypted if the app has keys."""

    id: str
    fresh_until: float
    took: float = 0.0
    stamps: dict[str, str] = {}
    call: str = ""


class Stamp(msgspec.Struct, gc=False):
    token: str
    expires: float


class Lease(msgspec.Struct, omit_defaults=True, gc=False):
    token: str
    stamps: dict[str, str] = {}
    awaited: bool = False  # by another process, which wants a hint when it ends
    expires: float = 0.0


class Sight(NamedTuple):
    """What one look at an address found."""

    id: str  # of the entry, valid or not; empty if there is none
    head: Head | None  # of a valid entry
    sealed: bytes
    stamps: dict[str, Stamp]
    lease: Lease | None


class Draft(NamedTuple):
    """An entry to be written."""

    sealed: bytes
    ttl: float
    grace: float
    took: float


encode = msgspec.json.Encoder().encode


def decoded(data: bytes | None, kind: type[T]) -> T | None:
    """A record that cannot be read counts as absent: the cache can always do without it."""
    try:
        return msgspec.json.decode(data, type=kind) if data else None
    except (msgspec.DecodeError, UnicodeError):
        return None


def _split(record: bytes | None) -> tuple[Head | None, bytes]:
    line, _, sealed = (record or b"").partition(b"\n")
    return decoded(line, Head), sealed


def _stamps(records: Mapping[str, bytes], names: Iterable[str]) -> dict[str, Stamp]:
    return {name: it for name in names if (it := decoded(records.get(STAMPS + name), Stamp))}


def _match(tokens: Mapping[str, str], stamps: Mapping[str, Stamp]) -> bool:
    return all(name in stamps and stamps[name].token == token for name, token in tokens.items())


def look(store: Store, address: Address) -> Sight:
    names, records = address.stamps, store.read(address.records)
    head, sealed = _split(records.get(address.entry))
    stamps = _stamps(records, names) if names else {}
    lease = decoded(records.get(address.lease), Lease)
    if head is None:
        return Sight("", None, b"", stamps, lease)
    valid = address.accepts(head.call, head.stamps)
    if valid and head.stamps:
        if head.stamps.keys() - names:  # its writer gave it more tags than this reader knows of
            others = list(head.stamps.keys() - names)
            stamps |= _stamps(store.read([STAMPS + name for name in others]), others)
        valid = _match(head.stamps, stamps)
    return Sight(head.id, head if valid else None, sealed, stamps, lease)


def unchanged(store: Store, tokens: Mapping[str, str]) -> bool:
    """Whether none of these tags has been invalidated."""
    names = list(tokens)
    return not names or _match(tokens, _stamps(store.read([STAMPS + n for n in names]), names))


def claim(
    store: Store, address: Address, sight: Sight, token: str, life: float, now: float, force: bool
) -> Lease | None:
    """The lease as it now stands, whoever holds it. None if the entry has changed since `sight`."""
    life += _LONGEST_LOAD
    # Other stamps are not locked, so that loads neither queue up on a popular tag nor wait for a
    # caller's transaction that invalidates it.
    short = [
        name
        for name in address.stamps
        if name not in sight.stamps or sight.stamps[name].expires < now + 1.5 * life
    ]
    seen = sight.lease
    ours = {n: it for n, it in seen.stamps.items() if n in address.stamps} if seen else {}
    doomed = seen.token if seen and not _match(ours, sight.stamps) else None

    def decide(tx: Transaction) -> Lease | None:
        head, _ = _split(tx.records.get(address.entry))
        if not force and (head.id if head else "") != sight.id:
            return None
        held = decoded(tx.records.get(address.lease), Lease)
        if held and not force and held.token != doomed:
            if not held.awaited:
                held.awaited = True
                tx.put(address.lease, encode(held), held.expires)  # its holder may be dead
            return held
        tokens = {name: sight.stamps[name].token for name in address.stamps if name not in short}
        lease = Lease(token, tokens | _prolong(tx, short, life), bool(held and held.awaited))
        _put_lease(tx, address.lease, lease)
        return lease

    keys = [address.entry, address.lease, *(STAMPS + name for name in short)]
    return store.transact(decide, records=keys)


def _prolong(tx: Transaction, names: list[str], life: float) -> dict[str, str]:
    stamps = _stamps(tx.records, names)
    for name in names:
        # A tag in repeated use lasts longer, which also makes it the last to be evicted.
        stamp = stamps.setdefault(name, Stamp(new_id(), 0.0))
        stamp.expires = max(stamp.expires, tx.now + (2 * life if stamp.expires else life))
        tx.put(STAMPS + name, encode(stamp), stamp.expires)
    return {name: stamp.token for name, stamp in stamps.items()}


def _put_lease(tx: Transaction, key: str, lease: Lease) -> None:
    lease.expires = tx.now + LEASE_SECONDS
    tx.put(key, encode(lease), lease.expires)


def owned(tx: Transaction, key: str, token: str) -> Lease | None:
    lease = decoded(tx.records.get(key), Lease)
    return lease if lease and lease.token == token else None


def renew(tx: Transaction, key: str, token: str) -> None:
    if lease := owned(tx, key, token):
        _put_lease(tx, key, lease)


def release(tx: Transaction, key: str, token: str) -> Lease | None:
    if lease := owned(tx, key, token):
        tx.delete(key)
    return lease


def write(tx: Transaction, address: Address, lease: Lease, draft: Draft | None) -> None:
    """Without a draft the old entry goes, since a newer value is known to exist."""
    if draft is None:
        tx.delete(address.entry)
        return
    head = Head(lease.token, tx.now + draft.ttl, draft.took, lease.stamps, address.call)
    tx.put(address.entry, b"%b\n%b" % (encode(head), draft.sealed), head.fresh_until + draft.grace)


def overwrite(tx: Transaction, address: Address, draft: Draft) -> None:
    """Store a value that was not loaded under a lease. It fences any load that is under way."""
    life = draft.ttl + draft.grace + _LONGEST_LOAD
    tx.delete(address.lease)
    write(tx, address, Lease(new_id(), _prolong(tx, list(address.stamps), life)), draft)

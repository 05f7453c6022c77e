"""A lock as the store keeps it, and the decisions about it."""

import zlib

import msgspec

from tarry._stores.contract import Transaction

PREFIX = "lock/"
CHANNEL = "locks"

# A waiter that has waited this long reserves the next turn. Otherwise a holder that asks again
# straight after its release would win every time.
_HUNGRY_AFTER = 0.5
_RESERVED_FOR = 3.0
# Names share counters, so that a lock for each order or user leaves no record behind.
_COUNTERS = 256


class Holder(msgspec.Struct):
    id: str
    host: str
    pid: int
    token: int = 0
    since: float = 0.0
    until: float = 0.0


class Heir(msgspec.Struct):
    id: str
    since: float
    until: float


class LockRecord(msgspec.Struct, omit_defaults=True):
    holder: Holder | None = None
    heir: Heir | None = None


class _Counter(msgspec.Struct):
    token: int


def counter_key(name: str) -> str:
    return f"fence/{zlib.crc32(name.encode()) % _COUNTERS:02x}"


def decode(data: bytes | None, now: float) -> LockRecord:
    record = msgspec.json.decode(data, type=LockRecord) if data else LockRecord()
    if record.holder and record.holder.until <= now:
        record.holder = None
    if record.heir and record.heir.until <= now:
        record.heir = None
    return record


def take(tx: Transaction, name: str, taker: Holder, lease: float, waited: float) -> LockRecord:
    """Give `taker` the lock if it may have it, or else the next turn if it has waited longest."""
    record = _load(tx, name)
    heir, first = record.heir, record.holder or record.heir
    is_heir = heir is not None and heir.id == taker.id
    # It is the holder already if the reply to its last try was lost.
    if first is None or first.id == taker.id:
        token = _next_token(tx, name)
        record.holder = Holder(taker.id, taker.host, taker.pid, token, tx.now, tx.now + lease)
        record.heir = None if is_heir else heir
    elif heir and is_heir:
        if heir.until - tx.now > _RESERVED_FOR * 0.75:
            return record
        heir.until = tx.now + _RESERVED_FOR
    elif waited >= _HUNGRY_AFTER and (heir is None or tx.now - waited < heir.since):
        record.heir = Heir(taker.id, tx.now - waited, tx.now + _RESERVED_FOR)
    else:
        return record
    _save(tx, name, record)
    return record


def renew(tx: Transaction, name: str, holder_id: str, lease: float) -> bool:
    record = _load(tx, name)
    if record.holder is None or record.holder.id != holder_id:
        return False
    record.holder.until = tx.now + lease
    _save(tx, name, record)
    return True


def give_up(tx: Transaction, name: str, taker_id: str) -> bool:
    """Drop the hold or the reservation of this taker, and nobody else's."""
    record = _load(tx, name)
    if record.holder and record.holder.id == taker_id:
        record.holder = None
    elif record.heir and record.heir.id == taker_id:
        record.heir = None
    else:
        return False
    _save(tx, name, record)
    return True


def _next_token(tx: Transaction, name: str) -> int:
    """The counter outlasts a clock that steps back, and the clock a store that loses its data."""
    key = counter_key(name)
    last = msgspec.json.decode(tx.records[key], type=_Counter).token if key in tx.records else 0
    token = max(last + 1, int(tx.now * 1e6))
    tx.put(key, msgspec.json.encode(_Counter(token)))
    return token


def _load(tx: Transaction, name: str) -> LockRecord:
    return decode(tx.records.get(PREFIX + name), tx.now)


def _save(tx: Transaction, name: str, record: LockRecord) -> None:
    if ends := [party.until for party in (record.holder, record.heir) if party]:
        tx.put(PREFIX + name, msgspec.json.encode(record), max(ends))
    else:
        tx.delete(PREFIX + name)

"""A lock as the store keeps it, and the decisions about it."""

import zlib

import msgspec

from tarry._core.clock_steps import stepped_back_by
from tarry._core.unknown_fields import encode_over
from tarry._stores.contract import Transaction

PREFIX = "lock/"
CHANNEL = "locks"

# A waiter that has waited this long reserves the next turn. Otherwise a holder that asks again
# straight after its release would win every time.
_RESERVE_AFTER = 0.5
_RESERVED_FOR = 3.0
# Names share counters, so that a lock for each order or user leaves no record behind.
_COUNTERS = 256


class LockHolder(msgspec.Struct):
    id: str
    host: str
    pid: int
    token: int = 0
    since: float = 0.0
    until: float = 0.0
    job: str | None = None


class NextWaiter(msgspec.Struct):
    id: str
    since: float
    until: float


class LockRecord(msgspec.Struct, omit_defaults=True):
    holder: LockHolder | None = None
    next_waiter: NextWaiter | None = msgspec.field(default=None, name="heir")
    written_at: float = 0.0  # 0 if an older release wrote the record

    def parties(self) -> list[LockHolder | NextWaiter]:
        return [party for party in (self.holder, self.next_waiter) if party]


class _TokenCounter(msgspec.Struct):
    token: int


def counter_key(name: str) -> str:
    return f"fence/{zlib.crc32(name.encode()) % _COUNTERS:02x}"


def decode(data: bytes | None, now: float) -> LockRecord:
    record = msgspec.json.decode(data, type=LockRecord) if data else LockRecord()
    # Each party keeps all the time that it had left at the last write. So a holder's lease still
    # ends no earlier in the store than in the holder's own process.
    if step := stepped_back_by(record.written_at, now):
        for party in record.parties():
            party.since -= step
            party.until -= step
    if record.holder and record.holder.until <= now:
        record.holder = None
    if record.next_waiter and record.next_waiter.until <= now:
        record.next_waiter = None
    return record


def acquire(
    tx: Transaction, name: str, caller: LockHolder, lease: float, waited: float
) -> LockRecord:
    """Give `caller` the lock if it is free, or else the next turn if it has waited longest."""
    record = _load(tx, name)
    next_waiter, first = record.next_waiter, record.holder or record.next_waiter
    is_next = next_waiter is not None and next_waiter.id == caller.id
    # It is the holder already if the reply to its last try was lost.
    if first is None or first.id == caller.id:
        token = _next_token(tx, name)
        record.holder = LockHolder(
            caller.id, caller.host, caller.pid, token, tx.now, tx.now + lease, caller.job
        )
        record.next_waiter = None if is_next else next_waiter
    elif next_waiter and is_next:
        if next_waiter.until - tx.now > _RESERVED_FOR * 0.75:
            return record
        next_waiter.until = tx.now + _RESERVED_FOR
    elif waited >= _RESERVE_AFTER and (next_waiter is None or tx.now - waited < next_waiter.since):
        record.next_waiter = NextWaiter(caller.id, tx.now - waited, tx.now + _RESERVED_FOR)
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


def release(tx: Transaction, name: str, caller_id: str) -> bool:
    """Remove this caller's hold or reservation, and nobody else's."""
    record = _load(tx, name)
    if record.holder and record.holder.id == caller_id:
        record.holder = None
    elif record.next_waiter and record.next_waiter.id == caller_id:
        record.next_waiter = None
    else:
        return False
    _save(tx, name, record)
    return True


def _next_token(tx: Transaction, name: str) -> int:
    """The next fencing token.

    The counter keeps tokens growing if the clock steps back. The clock keeps them growing if the
    store loses the counter.
    """
    key = counter_key(name)
    last = (
        msgspec.json.decode(tx.records[key], type=_TokenCounter).token if key in tx.records else 0
    )
    token = max(last + 1, int(tx.now * 1e6))
    tx.put(key, encode_over(tx.records.get(key), _TokenCounter(token)))
    return token


def _load(tx: Transaction, name: str) -> LockRecord:
    record = decode(tx.records.get(PREFIX + name), tx.now)
    if stepped_back_by(record.written_at, tx.now):
        _save(tx, name, record)  # or each read would start the remaining time again
    return record


def _save(tx: Transaction, name: str, record: LockRecord) -> None:
    if ends := [party.until for party in record.parties()]:
        record.written_at = tx.now
        tx.put(PREFIX + name, encode_over(tx.records.get(PREFIX + name), record), max(ends))
    else:
        tx.delete(PREFIX + name)

"""The callers in one process that wait for a lock, as operators see them. No lock depends on it."""

import msgspec

from tarry._stores.contract import Transaction

PREFIX = "lock-waiters/"
LIST_AFTER = 0.5  # a shorter wait causes no write
RENEW_AFTER = 2.0
MOST_LISTED = 50
_KEPT_FOR = 3 * RENEW_AFTER


class WaitingCallers(msgspec.Struct):
    lock: str
    host: str
    pid: int
    count: int
    first: list[tuple[str | None, float]]  # of each: its job, if it is one, and since when it waits


decode = msgspec.json.Decoder(WaitingCallers).decode


def save(tx: Transaction, queue_id: str, callers: WaitingCallers) -> None:
    """`callers` has how long each has waited, in place of since when."""
    if not callers.count:
        tx.delete(PREFIX + queue_id)
        return
    first = [(job, tx.now - waited) for job, waited in callers.first]
    data = msgspec.json.encode(msgspec.structs.replace(callers, first=first))
    tx.put(PREFIX + queue_id, data, tx.now + _KEPT_FOR)

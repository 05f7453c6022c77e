"""Each queue's counts of the last hour. The check for stalls and the first release read them."""

import msgspec

from tarry._core.paging import records
from tarry._stores.contract import Store, Transaction

BUCKET = 10
KEPT_FOR = 3600
_PREFIX = "activity/"


class Activity(msgspec.Struct, array_like=True):
    succeeded: int = 0
    failed: int = 0  # attempts, not jobs
    wait: float = 0  # the longest wait that was seen for the first job of the queue

    def add(self, other: "Activity") -> None:
        self.succeeded += other.succeeded
        self.failed += other.failed
        self.wait = max(self.wait, other.wait)


_decode = msgspec.json.Decoder(dict[str, Activity]).decode


def key_at(time: float) -> str:
    return f"{_PREFIX}{int(time) // BUCKET * BUCKET:012d}"


def add(tx: Transaction, by_queue: dict[str, Activity], now: float) -> None:
    """The transaction must have read `key_at(now)`."""
    bucket = _decode(tx.records.get(key_at(now), b"{}"))
    for queue, activity in by_queue.items():
        bucket.setdefault(queue, Activity()).add(activity)
    tx.put(key_at(now), msgspec.json.encode(bucket), now // BUCKET * BUCKET + KEPT_FOR)


def read(store: Store, starts: list[int]) -> dict[int, dict[str, Activity]]:
    stored = store.read(list(map(key_at, starts))) if starts else {}
    return {int(key.removeprefix(_PREFIX)): _decode(data) for key, data in stored.items()}


def recent(store: Store) -> dict[int, dict[str, Activity]]:
    """Counts by the bucket's start, then by queue. A bucket in which nothing happened is absent."""
    return {int(r.key.removeprefix(_PREFIX)): _decode(r.value) for r in records(store, _PREFIX)}

"""What workers have done recently, in short buckets of time, for charts."""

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


def report(store: Store, by_queue: dict[str, Activity]) -> None:
    start = int(store.now()) // BUCKET * BUCKET
    key = f"{_PREFIX}{start:012d}"

    def decide(tx: Transaction) -> None:
        bucket = _decode(tx.records.get(key, b"{}"))
        for queue, activity in by_queue.items():
            bucket.setdefault(queue, Activity()).add(activity)
        tx.put(key, msgspec.json.encode(bucket), start + KEPT_FOR)

    store.transact(decide, records=[key])


def recent(store: Store) -> dict[int, dict[str, Activity]]:
    """Counts by the bucket's start, then by queue. A bucket in which nothing happened is absent."""
    return {int(r.key.removeprefix(_PREFIX)): _decode(r.value) for r in records(store, _PREFIX)}

"""A worker's heartbeat record. The worker owns its claimed jobs until its lease expires."""

import msgspec

from tarry._core.paging import records
from tarry._stores.contract import Store

PREFIX = "worker/"


class WorkerRecord(msgspec.Struct):
    id: str
    host: str
    pid: int
    queues: tuple[str, ...]  # empty for all
    slots: int
    lease: float
    started: float = 0
    seen: float = 0
    running: int = 0
    stopping: bool = False
    format: int = 1  # the highest `min_format` that it can run

    def is_live(self, now: float) -> bool:
        return now - self.seen <= self.lease


def registered(store: Store) -> list[WorkerRecord]:
    """Live workers, and lost ones whose jobs have not been rescued yet."""
    return [msgspec.json.decode(r.value, type=WorkerRecord) for r in records(store, PREFIX)]

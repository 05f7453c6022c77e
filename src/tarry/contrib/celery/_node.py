"""A worker as Celery's remote control sees it, and the list of such workers."""

import os

import msgspec

from tarry._core.paging import records
from tarry._jobs.model import worker_record
from tarry._stores.contract import Store, Transaction

_PREFIX = "celery/node/"
_KEPT = 3600.0  # the worker's heartbeat, not this record, says whether it is alive


class CeleryNode(msgspec.Struct):
    id: str  # the worker's
    name: str
    queues: tuple[str, ...]  # empty for all
    pid: int = msgspec.field(default_factory=os.getpid)
    started: float = 0.0

    def serves(self, queue: str) -> bool:
        return not self.queues or queue in self.queues

    def shares_queues_with(self, other: "CeleryNode") -> bool:
        return not self.queues or any(map(other.serves, self.queues))

    def name_among(self, nodes: list["CeleryNode"]) -> str:
        """Celery merges the replies of equal names. So only the newest worker keeps its name."""
        newer = any(
            n.name == self.name and (n.started, n.id) > (self.started, self.id) for n in nodes
        )
        return self.name.replace("@", f".{self.pid}@", 1) if newer else self.name

    def register(self, store: Store) -> None:
        def decide(tx: Transaction) -> None:
            self.started = self.started or tx.now
            tx.put(_PREFIX + self.id, msgspec.json.encode(self), tx.now + _KEPT)

        store.transact(decide)

    def deregister(self, store: Store) -> None:
        store.transact(lambda tx: tx.delete(_PREFIX + self.id))


def live_nodes(store: Store) -> list[CeleryNode]:
    now = store.now()
    live = {w.id for w in worker_record.registered(store) if w.is_live(now) and not w.stopping}
    nodes = [msgspec.json.decode(r.value, type=CeleryNode) for r in records(store, _PREFIX)]
    return [node for node in nodes if node.id in live]

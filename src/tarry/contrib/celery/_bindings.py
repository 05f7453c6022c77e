"""Which queues are bound to which exchanges. Workers declare that, and producers read it."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec

from tarry._core.paging import records
from tarry._stores.contract import Store, Transaction

_PREFIX = "celery/binding/"
RENEW_EVERY = 10.0


class QueueBinding(msgspec.Struct, frozen=True):
    exchange: str
    kind: str  # the exchange's type
    routing_key: str
    queue: str
    durable: bool  # False for the queue of one worker, such as a `Broadcast`


def of_queues(queues: Iterable[Any]) -> list[QueueBinding]:
    return [
        QueueBinding(
            bound.exchange.name, bound.exchange.type, bound.routing_key or "", queue.name,
            not queue.auto_delete,
        )
        for queue in queues
        for bound in (queue, *queue.bindings)
        if bound.exchange and bound.exchange.name
    ]  # fmt: skip


def _key(binding: QueueBinding) -> str:
    return _PREFIX + hashlib.sha256(msgspec.json.encode(binding)).hexdigest()[:32]


def declare(store: Store, bindings: list[QueueBinding]) -> None:
    def decide(tx: Transaction) -> None:
        for binding in bindings:
            expires = None if binding.durable else tx.now + 3 * RENEW_EVERY
            tx.put(_key(binding), msgspec.json.encode(binding), expires)

    if bindings:
        store.transact(decide)


def withdraw(store: Store, bindings: list[QueueBinding]) -> None:
    if keys := [_key(binding) for binding in bindings if not binding.durable]:
        store.transact(lambda tx: tx.deletes.update(keys))


def stored(store: Store) -> list[QueueBinding]:
    return [msgspec.json.decode(r.value, type=QueueBinding) for r in records(store, _PREFIX)]

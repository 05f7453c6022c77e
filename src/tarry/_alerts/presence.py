"""A value that a worker keeps in the store while it runs, for other workers to read."""

import contextlib
from time import monotonic

from tarry._core.paging import records
from tarry._errors import StoreUnavailable
from tarry._jobs.feature import WorkerInfo
from tarry._stores.contract import Store

_MIN_TTL = 3.0  # the value can be renewed only once a second


class Presence:
    def __init__(self, store: Store, prefix: str, worker: WorkerInfo) -> None:
        self._store, self._prefix, self._key = store, prefix, prefix + worker.id
        self._ttl = max(worker.lease, _MIN_TTL)
        self._value: bytes | None = None
        self._renew_at = 0.0

    def publish(self, value: bytes) -> None:
        if value != self._value or monotonic() >= self._renew_at:
            renew_at = monotonic() + self._ttl / 4
            self._store.transact(lambda tx: tx.put(self._key, value, tx.now + self._ttl))
            self._value, self._renew_at = value, renew_at

    def read_others(self) -> list[bytes]:
        return [r.value for r in records(self._store, self._prefix) if r.key != self._key]

    def remove(self) -> None:
        if self._value is not None:
            with contextlib.suppress(StoreUnavailable):  # it expires in any case
                self._store.transact(lambda tx: tx.delete(self._key))

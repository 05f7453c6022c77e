"""A value that a worker keeps in the store while it runs, for other workers to read."""

import contextlib

from tarry._core.paging import records
from tarry._errors import StoreUnavailable
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.maintenance import WorkerInfo

_MIN_TTL = 3.0  # the value can be renewed only once a second


class Presence:
    def __init__(self, engine: Engine, prefix: str, worker: WorkerInfo) -> None:
        self._store, self._clock = engine.core.store, engine.clock
        self._prefix, self._key = prefix, prefix + worker.id
        self._ttl = max(worker.lease, _MIN_TTL)
        self._value: bytes | None = None
        self._renew_at = 0.0

    def publish(self, value: bytes) -> None:
        if value != self._value or self._clock.now() >= self._renew_at:
            renew_at = self._clock.now() + self._ttl / 4
            self._store.transact(lambda tx: tx.put(self._key, value, tx.now + self._ttl))
            self._value, self._renew_at = value, renew_at

    def read_others(self) -> list[bytes]:
        return [r.value for r in records(self._store, self._prefix) if r.key != self._key]

    def remove(self) -> None:
        if self._value is not None:
            with contextlib.suppress(StoreUnavailable):  # it expires in any case
                self._store.transact(lambda tx: tx.delete(self._key))

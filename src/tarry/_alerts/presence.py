"""A note that a worker keeps in the store for as long as it lives, for other workers to read."""

import contextlib
from time import monotonic

from tarry._core.paging import records
from tarry._errors import StoreUnavailable
from tarry._jobs.feature import WorkerInfo
from tarry._stores.contract import Store

_SHORTEST_LIFE = 3.0  # its duties turn once a second


class Presence:
    def __init__(self, store: Store, prefix: str, worker: WorkerInfo) -> None:
        self._store, self._prefix, self._key = store, prefix, prefix + worker.id
        self._life = max(worker.lease, _SHORTEST_LIFE)
        self._note: bytes | None = None
        self._renew_at = 0.0

    def show(self, note: bytes) -> None:
        if note != self._note or monotonic() >= self._renew_at:
            renew_at = monotonic() + self._life / 4
            self._store.transact(lambda tx: tx.put(self._key, note, tx.now + self._life))
            self._note, self._renew_at = note, renew_at

    def others(self) -> list[bytes]:
        return [r.value for r in records(self._store, self._prefix) if r.key != self._key]

    def withdraw(self) -> None:
        if self._note is not None:
            with contextlib.suppress(StoreUnavailable):  # it expires in any case
                self._store.transact(lambda tx: tx.delete(self._key))

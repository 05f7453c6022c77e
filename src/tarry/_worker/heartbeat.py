"""One record that keeps the lease on all of a worker's jobs."""

import os
import re
import socket
from collections.abc import Callable
from time import monotonic

import msgspec

from tarry._jobs.workers import PREFIX, WorkerRecord
from tarry._stores.contract import Store, Transaction
from tarry._worker.settings import Settings

_KEPT_FOR = 7 * 86400  # if no worker is ever there to rescue it
_DOUBT_FOR = 120.0


class Heartbeat:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)[:64]
        self.id = f"{host}:{os.getpid()}:{os.urandom(3).hex()}"
        self.record = WorkerRecord(
            self.id, host, os.getpid(), settings.queues, settings.slots, settings.lease
        )
        self.interval = settings.lease / 6
        self.running: Callable[[], int] = lambda: 0
        self.renewed: Callable[[], None] = lambda: None
        self._fresh_until = 0.0
        self._unbroken_since: float | None = None
        self._doubts: dict[str, float] = {}

    def step(self) -> float:
        started, record = monotonic(), self.record

        def decide(tx: Transaction) -> float:
            beat = msgspec.structs.replace(
                record, started=record.started or tx.now, seen=tx.now, running=self.running()
            )
            tx.put(PREFIX + self.id, msgspec.json.encode(beat), tx.now + _KEPT_FOR)
            return tx.now

        try:
            now = self._store.transact(decide, records=[PREFIX + self.id])
        except Exception:
            self._unbroken_since = None
            raise
        self._unbroken_since = self.witness_since(now) or now
        record.started, record.seen = record.started or now, now
        self._fresh_until = started + record.lease
        self.renewed()
        return self.interval - (monotonic() - started)

    def is_fresh(self) -> bool:
        """Whether a job claimed now would not be taken straight away."""
        return monotonic() < self._fresh_until - self.interval

    def witness_since(self, now: float) -> float | None:
        """Since when this worker has reached the store without a gap.

        Another worker's silence proves nothing for a time when the store may have been down.
        """
        return self._unbroken_since if now - self.record.seen <= self.record.lease / 2 else None

    def doubt(self, token: str) -> None:
        """A claim got no answer, so it may hold jobs that this worker never saw."""
        self._doubts[token] = monotonic() + _DOUBT_FOR

    def doubted(self) -> set[str]:
        for token, until in list(self._doubts.items()):
            if until < monotonic():
                del self._doubts[token]
        return set(self._doubts)

    def resign(self) -> None:
        self._store.transact(lambda tx: tx.delete(PREFIX + self.id))

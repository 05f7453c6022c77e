"""One record that keeps the lease on all of a worker's jobs."""

import logging
import os
import re
import socket
from collections.abc import Callable
from time import monotonic

import msgspec

from tarry._jobs.workers import PREFIX, WorkerRecord
from tarry._stores.contract import Store, Transaction
from tarry._worker.settings import Settings

log = logging.getLogger("tarry")

_KEPT_FOR = 7 * 86400  # if no worker is ever there to rescue it
_CLOCK_STEP = 5.0  # a smaller jump of the store's clock is not worth a warning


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
        self.reached_at = float("-inf")  # when the latest heartbeat that was stored began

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
        if (back := record.seen - now) > _CLOCK_STEP:
            log.warning(
                "The store's clock has stepped back by %.0f s. Jobs that were delayed before "
                "that will start late by the same time", back,
            )  # fmt: skip
        self._unbroken_since = self.witness_since(now) or now
        record.started, record.seen = record.started or now, now
        self._fresh_until, self.reached_at = started + record.lease, started
        self.renewed()
        return self.interval - (monotonic() - started)

    def is_fresh(self) -> bool:
        """Whether a job claimed now would not be taken straight away."""
        return monotonic() < self._fresh_until - self.interval

    def witness_since(self, now: float) -> float | None:
        """Since when this worker has reached the store without a gap.

        Another worker's silence proves nothing for a time when the store may have been down.
        """
        unbroken = -self.interval <= now - self.record.seen <= self.record.lease / 2
        return self._unbroken_since if unbroken else None

    def resign(self) -> None:
        self._store.transact(lambda tx: tx.delete(PREFIX + self.id))

"""One record that keeps the lease on all of a worker's jobs."""

import logging
import os
import re
import socket
from collections.abc import Callable

import msgspec

from tarry._core.monotonic import MonotonicClock
from tarry._jobs.model.worker_record import PREFIX, WorkerRecord
from tarry._stores.contract import FORMAT, Store, Transaction
from tarry._worker.settings import WorkerSettings

log = logging.getLogger("tarry")

_KEPT_FOR = 7 * 86400  # if no worker is ever there to rescue it
_CLOCK_STEP = 5.0  # a smaller jump of the store's clock is not worth a warning


class Heartbeat:
    def __init__(self, store: Store, settings: WorkerSettings, clock: MonotonicClock) -> None:
        self._store, self._clock = store, clock
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)[:64]
        self.id = f"{host}:{os.getpid()}:{os.urandom(3).hex()}"
        self.record = WorkerRecord(
            self.id, host, os.getpid(), settings.queues, settings.slots, settings.lease
        )
        self.record.format = FORMAT
        self.interval = settings.lease / 6
        self.running: Callable[[], int] = lambda: 0
        self.renewed: Callable[[], None] = lambda: None
        self._fresh_until = 0.0
        self._connected_since: float | None = None
        self.reached_at = float("-inf")  # when the latest heartbeat that was stored began

    def step(self) -> float:
        started, record = self._clock.now(), self.record

        def decide(tx: Transaction) -> float:
            beat = msgspec.structs.replace(
                record, started=record.started or tx.now, seen=tx.now, running=self.running()
            )
            tx.put(PREFIX + self.id, msgspec.json.encode(beat), tx.now + _KEPT_FOR)
            return tx.now

        try:
            now = self._store.transact(decide, records=[PREFIX + self.id])
        except Exception:
            self._connected_since = None
            raise
        if (back := record.seen - now) > _CLOCK_STEP:
            log.warning(
                "The store's clock has stepped back by %.0f s. Jobs that were delayed before "
                "that will start late by the same time", back,
            )  # fmt: skip
        self._connected_since = self.connected_since(now) or now
        record.started, record.seen = record.started or now, now
        self._fresh_until, self.reached_at = started + record.lease, started
        self.renewed()
        return self.interval - (self._clock.now() - started)

    def is_fresh(self) -> bool:
        """Whether the lease is recent enough that a rescue would not take new claims at once."""
        return self._clock.now() < self._fresh_until - self.interval

    def connected_since(self, now: float) -> float | None:
        """Return since when this worker has reached the store without a gap.

        Before that, the store may have been down, so a missing heartbeat proves nothing.
        """
        unbroken = -self.interval <= now - self.record.seen <= self.record.lease / 2
        return self._connected_since if unbroken else None

    def deregister(self) -> None:
        self._store.transact(lambda tx: tx.delete(PREFIX + self.id))

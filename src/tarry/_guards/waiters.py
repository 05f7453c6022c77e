"""The callers in one process that wait for locks. Only the first of each queue asks the store."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from tarry._core.offload import Offload
from tarry._guards.lease import LeaseRenewer
from tarry._guards.lock_record import CHANNEL
from tarry._stores.contract import Store

Wake = Callable[[], None]

_STUCK_AFTER = 2.0  # the first waiter may be a task whose event loop is blocked


class LockCaller(NamedTuple):
    id: str
    job: str | None
    began: float


class WaiterQueue:
    def __init__(self) -> None:
        self.waiters: dict[Wake, LockCaller] = {}
        self.listed: tuple[str, float] | None = (
            None  # the id of its record, and when it was written
        )
        self.first: Wake | None = None
        self.requested_at = monotonic()

    def may_try(self, wake: Wake) -> bool:
        if self.first != wake and monotonic() < self.requested_at + _STUCK_AFTER:
            return False
        self.requested_at = monotonic()
        return True


class LockWaiters:
    def __init__(self, offload: Offload, store: Store) -> None:
        self.store = store
        self.renewer = LeaseRenewer(store, offload)
        self._mutex = threading.RLock()
        self._queues: dict[str, WaiterQueue] = {}
        self._stop_listening: Callable[[], None] | None = None

    @contextmanager
    def join_queue(self, name: str, wake: Wake, waiter: LockCaller) -> Iterator[WaiterQueue]:
        with self._mutex:
            queue = self._queues.setdefault(name, WaiterQueue())
            queue.waiters[wake] = waiter
            queue.first = queue.first or wake
        try:
            yield queue
        finally:
            with self._mutex:
                del queue.waiters[wake]
                if not queue.waiters:
                    del self._queues[name]
                elif queue.first == wake:
                    queue.first = next(iter(queue.waiters))
                    queue.first()

    def listen(self) -> None:
        """Called once a lock is found taken, so that a process that never waits never listens."""
        with self._mutex:
            if self._stop_listening is None:
                self._stop_listening = self.store.listen(CHANNEL, self._on_release)

    def _on_release(self, name: str) -> None:
        for queue in [self._queues.get(name)] if name else list(self._queues.values()):
            if queue and queue.first:
                queue.first()

    def close(self) -> None:
        if self._stop_listening:
            self._stop_listening()

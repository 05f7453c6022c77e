"""Those in one process who wait for locks. Of each line, only the first asks the store."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from tarry._core.offload import Offload
from tarry._guards.lease import Renewer
from tarry._guards.lock_record import CHANNEL
from tarry._stores.contract import Store

Wake = Callable[[], None]

_STUCK_AFTER = 2.0  # the first in line may be a task whose loop is blocked


class Line:
    def __init__(self) -> None:
        self.wakes: dict[Wake, None] = {}
        self.first: Wake | None = None
        self.asked_at = monotonic()

    def may_ask(self, wake: Wake) -> bool:
        if self.first != wake and monotonic() < self.asked_at + _STUCK_AFTER:
            return False
        self.asked_at = monotonic()
        return True


class Waiters:
    def __init__(self, offload: Offload, store: Store) -> None:
        self.store = store
        self.renewer = Renewer(store, offload)
        self._mutex = threading.RLock()
        self._lines: dict[str, Line] = {}
        self._stop_listening: Callable[[], None] | None = None

    @contextmanager
    def line(self, name: str, wake: Wake) -> Iterator[Line]:
        with self._mutex:
            line = self._lines.setdefault(name, Line())
            line.wakes[wake] = None
            line.first = line.first or wake
        try:
            yield line
        finally:
            with self._mutex:
                del line.wakes[wake]
                if not line.wakes:
                    del self._lines[name]
                elif line.first == wake:
                    line.first = next(iter(line.wakes))
                    line.first()

    def listen(self) -> None:
        """Called once a lock is found taken, so that a process that never waits never listens."""
        with self._mutex:
            if self._stop_listening is None:
                self._stop_listening = self.store.listen(CHANNEL, self._hear)

    def _hear(self, name: str) -> None:
        for line in [self._lines.get(name)] if name else list(self._lines.values()):
            if line and line.first:
                line.first()

    def close(self) -> None:
        if self._stop_listening:
            self._stop_listening()

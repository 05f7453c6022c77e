"""A background thread that exists only while it has work."""

import logging
import threading
from collections.abc import Callable

from tarry._errors import TarryError
from tarry._forking import Joinable, start_thread, uses_gevent

log = logging.getLogger("tarry")


class OnDemandThread:
    """Calls `step` every `period` seconds from `start` until it returns False."""

    def __init__(self, name: str, period: float, step: Callable[[], bool]) -> None:
        self._name, self._period, self._step = name, period, step
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._wanted = self._stopped = False
        self._thread: Joinable | None = None
        self._under_gevent = uses_gevent()

    @property
    def running(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        with self._lock:
            self._wanted = True
            if self._thread is None and not self._stopped:
                self._thread = start_thread(f"tarry-cache-{self._name}", self._run)

    def run_now(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        """Stop permanently. Waits for a step that is running."""
        with self._lock:
            self._stopped, thread = True, self._thread
        self._wake.set()
        if thread:
            thread.join()

    def _run(self) -> None:
        while True:
            self._wake.wait(self._period)
            self._wake.clear()
            # A real thread from before gevent's patch must not share connections with greenlets.
            if uses_gevent() != self._under_gevent:
                self._stopped = True
            self._wanted, more = False, True
            try:
                more = not self._stopped and self._step()
            except TarryError as error:
                log.debug("The cache's %s thread will try again: %s", self._name, error)
            except Exception:
                log.exception("The cache's %s thread failed, and will try again", self._name)
            with self._lock:
                if self._stopped or not (more or self._wanted):
                    self._thread = None
                    return

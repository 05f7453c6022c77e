"""A thread that repeats one duty, and outlives its errors."""

import logging
import threading
from collections.abc import Callable
from time import monotonic

from tarry._errors import TarryError
from tarry._jobs.feature import Duty

log = logging.getLogger("tarry")


class Loop:
    """`store_reached_at` gives the last time that the store is known to have answered."""

    def __init__(self, duty: Duty, store_reached_at: Callable[[], float]) -> None:
        self.duty = duty
        self._store_reached_at = store_reached_at
        self.succeeded_at = monotonic()
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._live, name=f"tarry {duty.name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self, _hint: str = "") -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(timeout, 0))

    def _live(self) -> None:
        self._run()
        if self.duty.close:
            self.duty.close()

    def _run(self) -> None:
        failures, last, failed_at = 0, "", 0.0
        while True:
            self._woken.clear()
            if self._stopping:
                return
            try:
                pause = self.duty.step()
            except Exception as error:
                if str(error) != last:
                    expected = isinstance(error, TarryError)
                    log.warning("%s failed: %s", self.duty.name, error, exc_info=not expected)
                failures, last, failed_at = failures + 1, str(error), monotonic()
                # Deaf to hints, which would turn a lasting fault into a busy loop.
                resume = monotonic() + min(0.05 * 2 ** min(failures, 5), 1.0)
                while not self._stopping and (left := resume - monotonic()) > 0:
                    self._woken.wait(left)
                    self._woken.clear()
                continue
            self.succeeded_at = monotonic()
            # A step with nothing to do succeeds without the store, so it proves no recovery.
            if failures and self._store_reached_at() > failed_at:
                log.info("%s works again", self.duty.name)
                failures, last = 0, ""
            if pause > 0:
                self._woken.wait(min(pause, threading.TIMEOUT_MAX))

"""Repeating a maintenance task, also after it has raised an error."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from tarry._core.monotonic import MonotonicClock
from tarry._errors import TarryError
from tarry._jobs.state.maintenance import MaintenanceTask
from tarry._stores.partial_outage import skipping_outages

log = logging.getLogger("tarry")


class Periodic(ABC):
    """One task's turns. A subclass decides when to call `run_once`: a thread, or a simulation.

    `store_reached_at` returns the last time at which the store is known to have answered.
    """

    def __init__(
        self, task: MaintenanceTask, clock: MonotonicClock, store_reached_at: Callable[[], float]
    ) -> None:
        self.task = task
        self.succeeded_at = clock.now()
        self._clock, self._store_reached_at = clock, store_reached_at
        self._failures, self._last_error, self._failed_at = 0, "", 0.0

    def run_once(self) -> tuple[float, bool]:
        """Take one step. Return the pause before the next, and whether `wake` may end it."""
        try:
            with skipping_outages():
                pause = self.task.step()
        except Exception as error:
            if str(error) != self._last_error:
                expected = isinstance(error, TarryError)
                log.warning("%s failed: %s", self.task.name, error, exc_info=not expected)
            self._failures += 1
            self._last_error, self._failed_at = str(error), self._clock.now()
            # If notifications could end this pause, a lasting fault would become a busy loop.
            return min(0.05 * 2 ** min(self._failures, 5), 1.0), False
        self.succeeded_at = self._clock.now()
        # A step with nothing to do succeeds without the store, so it proves no recovery.
        if self._failures and self._store_reached_at() > self._failed_at:
            log.info("%s works again", self.task.name)
            self._failures, self._last_error = 0, ""
        return pause, True

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def wake(self, _message: str = "") -> None:
        """Take the next step now. If a step is running, take another right after it."""

    @abstractmethod
    def stop(self) -> None:
        """Take no more steps, and then call the task's `close`. It does not wait."""

    @abstractmethod
    def join(self, timeout: float) -> None:
        """Wait until it has stopped."""


class PeriodicThread(Periodic):
    def __init__(
        self, task: MaintenanceTask, clock: MonotonicClock, store_reached_at: Callable[[], float]
    ) -> None:
        super().__init__(task, clock, store_reached_at)
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"tarry {task.name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self, _message: str = "") -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(timeout, 0))

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._stopped.is_set():
                break
            pause, may_wake = self.run_once()
            if pause > 0:
                (self._woken if may_wake else self._stopped).wait(min(pause, threading.TIMEOUT_MAX))
        if self.task.close:
            self.task.close()

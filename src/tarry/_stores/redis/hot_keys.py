"""Letting one thread at a time try a transaction on a job or record that many threads want.

Without this, most attempts meet a conflict and are wasted. With 32 threads on one record, each
transaction then takes five times as long.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Collection, Iterator

from tarry._forking import reset_after_fork


class HotKeys:
    """This only saves work. The server still checks every transaction for conflicts.

    A name is "j" and a job's id, or "r" and a record's key, as in lua/plan_commit.lua.
    """

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[threading.Event]] = {}

    def find(self, jobs: Collection[str], records: Collection[str]) -> str | None:
        """Return the name of one of these that other threads are waiting for."""
        if not self._waiting:
            return None
        names = [*(f"r{key}" for key in records), *(f"j{job_id}" for job_id in jobs)]
        return next((name for name in names if name in self._waiting), None)

    @contextlib.contextmanager
    def queue_for(self, name: str) -> Iterator[threading.Event]:
        """Join the threads that want `name`. The event is set when this thread is the first."""
        is_first, lock, waiting = threading.Event(), self._lock, self._waiting
        with lock:
            queue = waiting.setdefault(name, deque())
            queue.append(is_first)
            queue[0].set()
        try:
            yield is_first
        finally:
            with lock:
                queue.remove(is_first)
                if queue:
                    queue[0].set()
                else:
                    del waiting[name]

"""Lining up the threads of one process that want the same hot key, so that one at a time tries."""

import threading
from collections import deque
from collections.abc import Callable, Collection

from tarry._forking import reset_after_fork


class Turns:
    """Only saves work: a transaction that goes out of turn is still checked by the server."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[str, deque[threading.Event]] = {}

    def hot(self, jobs: Collection[str], records: Collection[str]) -> str | None:
        """The name of one of these that threads are already lined up for."""
        if not self._lines:
            return None
        names = [*(f"r{key}" for key in records), *(f"j{job_id}" for job_id in jobs)]
        return next((name for name in names if name in self._lines), None)

    def join(self, name: str) -> tuple[threading.Event, Callable[[], None]]:
        """An event that is set when the caller's turn comes, and a function to leave the line."""
        turn, lock, lines = threading.Event(), self._lock, self._lines

        def leave() -> None:
            with lock:
                line.remove(turn)
                if line:
                    line[0].set()
                else:
                    del lines[name]

        with lock:
            line = lines.setdefault(name, deque())
            line.append(turn)
            line[0].set()
        return turn, leave

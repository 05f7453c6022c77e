"""Making the threads of a worker's child share a few connections, however many threads it has.

A hard limit could deadlock: two calls may wait for a row whose holder needs one more call before it
commits. So a caller that has waited too long takes over the oldest turn, and the pool grows.
"""

import threading
from _thread import LockType
from collections import deque

from tarry._forking import reset_after_fork

PATIENCE = 0.2  # seconds

Turn = LockType  # released when it is granted to a caller that waits


class Turns:
    at_once: int | None = None  # for each pool of this process; None for no limit

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._granted: list[Turn] = []  # the oldest is first
        self._waiting: deque[Turn] = deque()

    def take(self, time_left: float) -> Turn:
        """Wait in order of arrival, for a small part of `time_left` at most. Never fails."""
        turn = threading.Lock()
        with self._lock:
            if self.at_once is None or len(self._granted) < self.at_once:
                self._granted.append(turn)
                return turn
            turn.acquire()
            self._waiting.append(turn)
        try:
            if not turn.acquire(timeout=max(min(PATIENCE, time_left / 4), 0)):
                with self._lock:
                    if turn in self._waiting:
                        self._waiting.remove(turn)
                        self._granted = [*self._granted[1:], turn]
        except BaseException:
            self.end(turn)
            raise
        return turn

    def end(self, turn: Turn | None) -> None:
        if turn is None:
            return
        with self._lock:
            if turn in self._granted:
                self._granted.remove(turn)
                if self._waiting:
                    self._granted.append(following := self._waiting.popleft())
                    following.release()
            elif turn in self._waiting:
                self._waiting.remove(turn)

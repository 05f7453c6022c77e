"""Making the threads of a worker's child share a few connections, however many threads it has.

A hard limit could deadlock: two calls may wait for a row whose holder needs one more call before it
commits. So when no turn has ended for a while, a caller takes over the oldest, and the pool grows.
"""

import threading
from _thread import LockType
from collections import deque
from time import monotonic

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
        self._changes = 0  # how often a turn has passed to a caller that waited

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
            self._wait(turn, monotonic() + time_left / 4)
        except BaseException:
            self.end(turn)
            raise
        return turn

    def _wait(self, turn: Turn, latest: float) -> None:
        while True:
            changes, left = self._changes, latest - monotonic()
            if turn.acquire(timeout=max(min(PATIENCE, left), 0)):
                return
            with self._lock:
                if turn in self._waiting and (changes == self._changes or left <= PATIENCE):
                    self._waiting.remove(turn)
                    self._granted = [*self._granted[1:], turn]
                    self._changes += 1
                    return

    def end(self, turn: Turn | None) -> None:
        if turn is None:
            return
        with self._lock:
            if turn in self._granted:
                self._granted.remove(turn)
                if self._waiting:
                    self._granted.append(following := self._waiting.popleft())
                    self._changes += 1
                    following.release()
            elif turn in self._waiting:
                self._waiting.remove(turn)

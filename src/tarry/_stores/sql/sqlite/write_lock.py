"""One `flock` around every commit and checkpoint of a database file.

SQLite's own busy handler starves writers, and before 3.51.3 a checkpoint that races a write can
corrupt the file. The lock is on a side file, because closing any descriptor of the database
itself would drop SQLite's locks.
"""

import os
import sys
import threading

if sys.platform != "win32":
    import fcntl


class WriteLock:
    """Used by one thread at a time."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None
        self._changed = threading.Condition()
        self._waiting = self._wanted = self._granted = False

    def acquire(self, timeout: float) -> bool:
        if sys.platform == "win32":
            return True
        if self._fd is None:
            self._fd = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o666)
        if not self._waiting:
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                pass
        # flock has no timeout and polling it is unfair, so a thread does the waiting.
        with self._changed:
            self._wanted = True
            if not self._waiting:
                self._waiting = True
                threading.Thread(target=self._wait, args=(os.dup(self._fd),), daemon=True).start()
            try:
                return self._changed.wait_for(lambda: self._granted, max(timeout, 0))
            except BaseException:
                if self._granted:
                    self.release()
                raise
            finally:
                self._wanted = self._granted = False

    def _wait(self, fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX)
        with self._changed:
            if self._wanted:
                self._granted = True
                self._changed.notify()
            else:
                fcntl.flock(fd, fcntl.LOCK_UN)
            self._waiting = False
            os.close(fd)

    def release(self) -> None:
        if self._fd is not None:
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def close(self) -> None:
        # A thread that still waits was given this descriptor's lock to hand over, so it stays.
        if self._fd is not None and not self._waiting:
            os.close(self._fd)
            self._fd = None

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._waiting = False
        self.close()

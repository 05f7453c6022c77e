"""One file lock around every commit and checkpoint of a database file.

SQLite's own busy handler starves writers, and before 3.51.3 a checkpoint that races a write can
corrupt the file. The lock is on a separate file, because closing any descriptor of the database
itself would drop SQLite's locks.
"""

import os
import sys
import threading
from functools import partial

from tarry._forking import run_blocking, start_thread

if sys.platform == "win32":
    from tarry._win32 import lock_file, unlock_file
else:
    import fcntl

    def lock_file(fd: int, wait: bool) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def unlock_file(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)


class WriteLock:
    """Only one thread at a time may use an instance."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self._fd: int | None = None
        self._changed = threading.Condition()
        self._waiting = self._wanted = self._granted = False

    def acquire(self, timeout: float) -> bool:
        if self._fd is None:
            self._fd, self._pid = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o666), os.getpid()
        if not self._waiting:
            try:
                lock_file(self._fd, False)
                return True
            except BlockingIOError:
                pass
        # The lock has no timeout, and a caller that polls it can starve. So a thread waits for it.
        with self._changed:
            if not self._waiting:
                if not start_thread("tarry-write-lock", partial(self._wait, self._fd)):
                    return False
                self._waiting = True
            self._wanted = True
            try:
                return self._changed.wait_for(lambda: self._granted, max(timeout, 0))
            except BaseException:
                if self._granted:
                    self.release()
                raise
            finally:
                self._wanted = self._granted = False

    def _wait(self, fd: int) -> None:
        run_blocking(lock_file, fd, True)
        with self._changed:
            if self._wanted:
                self._granted = True
                self._changed.notify()
            else:
                unlock_file(fd)
            self._waiting = False

    def release(self) -> None:
        if self._fd is not None:
            unlock_file(self._fd)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child does not have the waiting thread
            self._waiting = False
        if self._fd is not None and not self._waiting:
            os.close(self._fd)
            self._fd = None

    def __del__(self) -> None:
        self.close()

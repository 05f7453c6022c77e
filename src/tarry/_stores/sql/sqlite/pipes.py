"""Notifications on Linux and macOS. A listener's entry is a named pipe."""

import contextlib
import errno
import os
import select
import sys
import threading
from collections.abc import Callable, Iterable

from tarry._forking import start_thread
from tarry._stores.sql.sqlite.listeners import FolderNotifier

assert sys.platform != "win32"


class PipeNotifier(FolderNotifier[int]):
    def _connect(self, entry: os.DirEntry[str]) -> int | None:
        if entry.is_symlink() or entry.is_file():
            return None
        try:
            os.close(os.open(entry, os.O_WRONLY | os.O_NONBLOCK))
            # Also open for reading, so that a listener's exit cannot raise SIGPIPE here.
            return os.open(entry, os.O_RDWR | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:  # left by a listener that was killed
                with contextlib.suppress(OSError):
                    os.unlink(entry)
            return None

    def _send(self, listener: int, message: bytes) -> None:
        with contextlib.suppress(OSError):  # the pipe is full
            os.write(listener, message + b"\0")

    def _disconnect(self, listener: int) -> None:
        os.close(listener)

    def _listen(
        self, path: str, deliver: Callable[[Iterable[bytes]], None], stopped: threading.Event
    ) -> Callable[[], None]:
        hidden = os.path.join(self._folder, f".{os.path.basename(path)}")
        os.mkfifo(hidden)
        fd = os.open(hidden, os.O_RDWR | os.O_NONBLOCK)
        os.rename(hidden, path)  # only now, because publishers delete a pipe with no reader
        wake_fd = os.dup(fd)

        def read() -> None:
            # gevent patches `poll`. It does not patch a blocking `os.read`.
            poller, rest = select.poll(), b""
            poller.register(fd, select.POLLIN)
            try:
                while not stopped.is_set():
                    poller.poll()
                    with contextlib.suppress(BlockingIOError):
                        *messages, rest = (rest + os.read(fd, 65536)).split(b"\0")
                        deliver(messages)
            finally:
                os.close(fd)

        def remove() -> None:
            with contextlib.suppress(OSError):
                os.unlink(path)
            with contextlib.suppress(BlockingIOError):  # a full pipe wakes the reader anyway
                os.write(wake_fd, b"\0")
            os.close(wake_fd)

        if not start_thread("tarry-listen", read):
            remove()
            os.close(fd)
            return lambda: None
        return remove

"""Notifications between the processes of one host.

Each listener reads its own named pipe, in a folder beside the database. A publisher writes to
every pipe of the channel.
"""

import contextlib
import errno
import logging
import os
import select
import threading
import zlib
from collections.abc import Callable
from time import monotonic

from tarry._forking import reset_after_fork, start_thread

log = logging.getLogger("tarry")

_RESCAN_EVERY = 0.5  # the folder's modification time may be too coarse to show a new pipe


class PipeNotifier:
    def __init__(self, folder: str, namespace: str) -> None:
        self._folder, self._namespace = folder, namespace
        self._open_pipes: dict[str, list[int]] = {}  # by channel
        self._folder_modified, self._rescan_at = 0, 0.0
        self._stops: set[Callable[[], None]] = set()
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _prefix(self, channel: str) -> str:
        return f"{self._namespace}.{zlib.crc32(channel.encode()):08x}."

    def publish(self, channel: str, message: str) -> None:
        with self._lock:
            try:
                modified = os.stat(self._folder).st_mtime_ns
                if modified != self._folder_modified or monotonic() > self._rescan_at:
                    self._close_pipes()
                    self._folder_modified, self._rescan_at = modified, monotonic() + _RESCAN_EVERY
                if channel not in self._open_pipes:
                    self._open_pipes[channel] = self._connect(self._prefix(channel))
            except OSError:
                return
            for fd in self._open_pipes[channel]:
                with contextlib.suppress(OSError):  # the pipe is full; its reader also polls
                    os.write(fd, message.encode() + b"\0")

    def _connect(self, prefix: str) -> list[int]:
        pipes = []
        for entry in list(os.scandir(self._folder)):
            if entry.name.startswith(prefix) and not entry.is_symlink() and not entry.is_file():
                try:
                    os.close(os.open(entry, os.O_WRONLY | os.O_NONBLOCK))
                    # Also open for reading, so that a listener's exit cannot raise SIGPIPE here.
                    pipes.append(os.open(entry, os.O_RDWR | os.O_NONBLOCK))
                except OSError as error:
                    if error.errno == errno.ENXIO:  # left by a listener that was killed
                        with contextlib.suppress(OSError):
                            os.unlink(entry)
        return pipes

    def _close_pipes(self) -> None:
        while self._open_pipes:
            for fd in self._open_pipes.popitem()[1]:
                os.close(fd)

    def close(self) -> None:
        for stop in list(self._stops):
            stop()
        with self._lock:
            self._close_pipes()

    def __del__(self) -> None:
        self._close_pipes()

    def listen(self, channel: str, callback: Callable[[str], None]) -> Callable[[], None]:
        unique = os.urandom(8).hex()
        hidden = os.path.join(self._folder, f".{unique}")
        path = os.path.join(self._folder, self._prefix(channel) + unique)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder)
            os.mkfifo(hidden)
            fd = os.open(hidden, os.O_RDWR | os.O_NONBLOCK)
            os.rename(hidden, path)  # only now, because publishers delete a pipe with no reader
        except OSError as error:
            log.warning("Cannot listen for notifications, so polling instead: %s", error)
            return lambda: None
        self._rescan_at = 0.0
        stopped, owner = threading.Event(), os.getpid()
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

        def deliver(messages: list[bytes]) -> None:
            for message in dict.fromkeys(messages):
                try:
                    if not stopped.is_set():
                        callback(message.decode(errors="replace"))
                except Exception:
                    log.exception("A listener on %r failed", channel)

        def stop() -> None:
            self._stops.discard(stop)
            if os.getpid() == owner and not stopped.is_set():
                stopped.set()
                with contextlib.suppress(OSError):
                    os.unlink(path)
                with contextlib.suppress(BlockingIOError):  # a full pipe wakes the reader anyway
                    os.write(wake_fd, b"\0")
                os.close(wake_fd)

        self._stops.add(stop)
        if not start_thread("tarry-listen", read):
            stop()
            os.close(fd)
        return stop

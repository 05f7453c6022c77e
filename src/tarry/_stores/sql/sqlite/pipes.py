"""Hints between the processes of one host: each listener reads a named pipe beside the database."""

import contextlib
import errno
import logging
import os
import threading
import zlib
from collections.abc import Callable
from time import monotonic

from tarry._forking import reset_after_fork
from tarry._stores.hints import Hear

log = logging.getLogger("tarry")


class Pipes:
    def __init__(self, folder: str, namespace: str) -> None:
        self._folder, self._namespace = folder, namespace
        self._open: dict[str, list[int]] = {}
        self._seen = (0, 0.0)  # the folder's modification time, and when to look again anyway
        self._lock = threading.Lock()
        self._stops: set[Callable[[], None]] = set()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _prefix(self, channel: str) -> str:
        return f"{self._namespace}.{zlib.crc32(channel.encode()):08x}."

    def publish(self, channel: str, message: str) -> None:
        with self._lock:
            try:
                modified = os.stat(self._folder).st_mtime_ns
                if modified != self._seen[0] or monotonic() > self._seen[1]:
                    self._forget()
                    self._seen = (modified, monotonic() + 0.5)
                if channel not in self._open:
                    self._open[channel] = self._connect(self._prefix(channel))
            except OSError:
                return
            for fd in self._open[channel]:
                with contextlib.suppress(OSError):  # full: its reader is behind and will poll
                    os.write(fd, message.encode() + b"\0")

    def _connect(self, prefix: str) -> list[int]:
        pipes = []
        for entry in list(os.scandir(self._folder)):
            if entry.name.startswith(prefix) and not entry.is_symlink() and not entry.is_file():
                try:
                    os.close(os.open(entry, os.O_WRONLY | os.O_NONBLOCK))
                    # Also for reading, so that a listener's exit cannot raise SIGPIPE here.
                    pipes.append(os.open(entry, os.O_RDWR | os.O_NONBLOCK))
                except OSError as error:
                    if error.errno == errno.ENXIO:  # left by a listener that was killed
                        with contextlib.suppress(OSError):
                            os.unlink(entry)
        return pipes

    def _forget(self) -> None:
        while self._open:
            for fd in self._open.popitem()[1]:
                os.close(fd)

    def close(self) -> None:
        for stop in list(self._stops):
            stop()
        with self._lock:
            self._forget()

    def __del__(self) -> None:
        self._forget()

    def listen(self, channel: str, hear: Hear) -> Callable[[], None]:
        unique = os.urandom(8).hex()
        draft = os.path.join(self._folder, f".{unique}")
        path = os.path.join(self._folder, self._prefix(channel) + unique)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder)
            os.mkfifo(draft)
            fd = os.open(draft, os.O_RDWR)
            os.rename(draft, path)  # only now, or a publisher would take it for abandoned
        except OSError as error:
            log.warning("Cannot listen for wake-ups, so polling instead: %s", error)
            return lambda: None
        self._seen = (0, 0.0)
        stopped, owner = threading.Event(), os.getpid()
        poke = os.dup(fd)

        def read() -> None:
            rest = b""
            while not stopped.is_set():
                *messages, rest = (rest + os.read(fd, 65536)).split(b"\0")
                for message in dict.fromkeys(messages):
                    try:
                        if not stopped.is_set():
                            hear(message.decode(errors="replace"))
                    except Exception:
                        log.exception("A listener on %r failed", channel)
            os.close(fd)

        def stop() -> None:
            self._stops.discard(stop)
            if os.getpid() == owner and not stopped.is_set():
                stopped.set()
                with contextlib.suppress(OSError):
                    os.unlink(path)
                os.write(poke, b"\0")
                os.close(poke)

        threading.Thread(target=read, name="tarry-listen", daemon=True).start()
        self._stops.add(stop)
        return stop

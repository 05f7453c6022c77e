"""Notifications between the processes of one host.

Each listener has an entry in a folder beside the database. A publisher sends to every entry of
the channel.
"""

import contextlib
import logging
import os
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Generic, TypeVar

from tarry._forking import reset_after_fork

log = logging.getLogger("tarry")

Address = TypeVar("Address")

_RESCAN_EVERY = 0.5  # the folder's modification time may be too coarse to show a new entry


class FolderNotifier(ABC, Generic[Address]):
    def __init__(self, folder: str, namespace: str) -> None:
        self._folder, self._namespace = folder, namespace
        self._listeners: dict[str, list[Address]] = {}  # by channel
        self._folder_modified, self._rescan_at = 0, 0.0
        self._stops: set[Callable[[], None]] = set()
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    @abstractmethod
    def _connect(self, entry: os.DirEntry[str]) -> Address | None:
        """Return None, and delete the entry, if its listener is gone."""

    @abstractmethod
    def _send(self, listener: Address, message: bytes) -> None:
        """Never waits or raises. A listener that misses a message also polls."""

    def _disconnect(self, listener: Address) -> None:
        """Release what `_connect` has opened."""

    @abstractmethod
    def _listen(
        self, path: str, deliver: Callable[[Iterable[bytes]], None], stopped: threading.Event
    ) -> Callable[[], None]:
        """Add an entry whose path starts with `path`, and receive on a thread until `stopped`.

        Return a function that removes the entry and wakes the thread.
        """

    def _prefix(self, channel: str) -> str:
        return f"{self._namespace}.{zlib.crc32(channel.encode()):08x}."

    def publish(self, channel: str, message: str) -> None:
        with self._lock:
            try:
                modified = os.stat(self._folder).st_mtime_ns
                if modified != self._folder_modified or monotonic() > self._rescan_at:
                    self._disconnect_all()
                    self._folder_modified, self._rescan_at = modified, monotonic() + _RESCAN_EVERY
                if channel not in self._listeners:
                    prefix = self._prefix(channel)
                    entries = [e for e in os.scandir(self._folder) if e.name.startswith(prefix)]
                    found = map(self._connect, entries)
                    self._listeners[channel] = [each for each in found if each is not None]
            except OSError:
                return
            for listener in self._listeners[channel]:
                self._send(listener, message.encode())

    def _disconnect_all(self) -> None:
        while self._listeners:
            for listener in self._listeners.popitem()[1]:
                self._disconnect(listener)

    def close(self) -> None:
        for stop in list(self._stops):
            stop()
        with self._lock:
            self._disconnect_all()

    def __del__(self) -> None:
        self._disconnect_all()

    def listen(self, channel: str, callback: Callable[[str], None]) -> Callable[[], None]:
        stopped, owner = threading.Event(), os.getpid()

        def deliver(messages: Iterable[bytes]) -> None:
            for message in dict.fromkeys(messages):
                try:
                    if not stopped.is_set():
                        callback(message.decode(errors="replace"))
                except Exception:
                    log.exception("A listener on %r failed", channel)

        path = os.path.join(self._folder, self._prefix(channel) + os.urandom(8).hex())
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder)
            remove = self._listen(path, deliver, stopped)
        except OSError as error:
            log.warning("Cannot listen for notifications, so polling instead: %s", error)
            return lambda: None
        self._rescan_at = 0.0

        def stop() -> None:
            self._stops.discard(stop)
            if os.getpid() == owner and not stopped.is_set():
                stopped.set()
                remove()

        self._stops.add(stop)
        return stop

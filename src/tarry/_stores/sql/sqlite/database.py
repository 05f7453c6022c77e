"""Connections to one SQLite database: a writer and a few readers, all closed before a fork."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from tarry._errors import ConfigError, StoreUnavailable
from tarry._forking import reset_after_fork, uses_gevent
from tarry._stores.sql.sqlite.write_lock import WriteLock
from tarry._stores.timeouts import call_timeout

T = TypeVar("T")

_READERS = 4
_MIN_VERSION = (3, 35)  # for RETURNING
_BUSY_ERRORS = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_CONFIG_ERRORS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)


class _ConnectionSlot:
    """A connection that is opened on first use, and the lock that its user holds."""

    def __init__(self, write_lock: WriteLock | None = None) -> None:
        self.lock = threading.Lock()
        self.write_lock = write_lock
        self.connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None
        if self.write_lock:
            self.write_lock.close()


class Database:
    """`path` is None for a database in memory, which exists only in its one connection."""

    def __init__(self, path: str | None, synchronous: str, timeout: float, name: str) -> None:
        self._path, self._synchronous, self._timeout, self._name = path, synchronous, timeout, name
        self._writer = _ConnectionSlot()
        self._readers = [self._writer]
        self.slots = [] if path else [self._writer]
        self.after_fork()
        reset_after_fork(self)
        weakref.finalize(self, _close_all, self.slots).atexit = False
        _fork_guard.add(self)

    def after_fork(self) -> None:
        if self._path is None:
            self._writer.lock = threading.Lock()
            return
        self._writer = _ConnectionSlot(WriteLock(f"{os.path.realpath(self._path)}-lock"))
        self._readers = [_ConnectionSlot() for _ in range(_READERS)]
        # The old slots stay listed, because a thread from before gevent's patch may be using one.
        self.slots += [self._writer, *self._readers]

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        slot = next((s for s in self._readers if not s.lock.locked()), self._readers[0])
        return self._use(slot, lambda connection, _: work(connection))

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        slot = self._writer

        def transaction(connection: sqlite3.Connection, deadline: float) -> T:
            if slot.write_lock and not slot.write_lock.acquire(deadline - monotonic()):
                raise self._locked_error()
            try:
                connection.execute("BEGIN IMMEDIATE")
                result = work(connection)
                connection.commit()
                return result
            except BaseException:
                connection.rollback()
                raise
            finally:
                if slot.write_lock:
                    slot.write_lock.release()

        return self._use(slot, transaction)

    def _use(self, slot: _ConnectionSlot, work: Callable[[sqlite3.Connection, float], T]) -> T:
        lock, timeout = slot.lock, call_timeout(self._timeout)
        deadline = monotonic() + timeout
        if not lock.acquire(timeout=timeout):
            raise self._locked_error()
        try:
            while True:
                try:
                    if slot.connection is None:
                        slot.connection = self._connect()
                    return work(slot.connection, deadline)
                except sqlite3.DatabaseError as error:
                    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                    if code in _CONFIG_ERRORS:
                        raise ConfigError(f"cannot use {self._name}: {error}") from None
                    if code not in _BUSY_ERRORS:
                        raise StoreUnavailable(f"{self._name} failed: {error}") from error
                    if monotonic() > deadline:
                        raise self._locked_error() from None
                    time.sleep(0.002)  # SQLite does not always wait before it reports "busy"
                except PermissionError as error:
                    raise ConfigError(f"cannot use {self._name}: {error}") from None
        finally:
            lock.release()

    def _locked_error(self) -> StoreUnavailable:
        return StoreUnavailable(f"{self._name} stayed locked for {call_timeout(self._timeout):g} s")

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _MIN_VERSION:
            raise ConfigError(f"tarry needs SQLite 3.35 or later, not {sqlite3.sqlite_version}")
        connection = sqlite3.connect(
            self._path or ":memory:",
            timeout=0 if uses_gevent() else 0.05,  # SQLite's own wait would block every greenlet
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.executescript(
                # Memory mapping makes the checkpoint race far more likely to corrupt the file.
                "PRAGMA mmap_size = 0; PRAGMA journal_mode = WAL; PRAGMA fullfsync = ON;"
                f"PRAGMA synchronous = {self._synchronous}; PRAGMA temp_store = MEMORY;"
                "PRAGMA journal_size_limit = 67108864"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        for slot in list(self.slots):
            with slot.lock:
                self.close_slot(slot)

    def close_slot(self, slot: _ConnectionSlot) -> None:
        """The caller holds the slot's lock. A database in memory stays open, to keep its data."""
        if self._path:
            slot.close()


def _close_all(slots: list[_ConnectionSlot]) -> None:
    for slot in slots:
        slot.close()


class _ForkGuard:
    """Closes every connection before a fork, and lets none be opened until the fork is over.

    A child that inherits an open connection loses commits, even those on its own connections.
    """

    def __init__(self) -> None:
        self._databases: weakref.WeakSet[Database] = weakref.WeakSet()
        self._releases: list[Callable[[], None]] = []
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def add(self, database: Database) -> None:
        with self._lock:
            self._databases.add(database)

    def lock_all(self) -> None:
        (lock := self._lock).acquire()
        self._releases.append(lock.release)
        for database in list(self._databases):
            for slot in list(database.slots):
                (slot_lock := slot.lock).acquire()
                self._releases.append(slot_lock.release)
                database.close_slot(slot)

    def unlock_all(self) -> None:
        releases, self._releases = self._releases, []
        for release in reversed(releases):
            release()

    def unlock_all_in_child(self) -> None:
        # A write lock stays open while a thread waits for it. If the child kept that descriptor,
        # the file would stay locked after the parent died.
        for database in self._databases:
            for slot in database.slots:
                database.close_slot(slot)
        self.unlock_all()


_fork_guard = _ForkGuard()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_guard.lock_all,
        after_in_parent=_fork_guard.unlock_all,
        after_in_child=_fork_guard.unlock_all_in_child,
    )

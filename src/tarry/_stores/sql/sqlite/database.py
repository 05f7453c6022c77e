"""Connections to one SQLite database: a writer and a few readers, all closed before a fork."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from time import monotonic, sleep
from typing import TypeVar

from tarry._errors import ConfigError, StoreUnavailable
from tarry._stores.sql.sqlite.write_lock import WriteLock

T = TypeVar("T")

_READERS = 4
_OLDEST = (3, 35)  # for RETURNING
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_HOPELESS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None


class Database:
    """`path` is None for a database in memory, which lives in its only connection."""

    def __init__(self, path: str | None, synchronous: str, timeout: float, name: str) -> None:
        self._path, self._synchronous, self._timeout, self._name = path, synchronous, timeout, name
        self._writer = _Slot()
        self._readers = [_Slot() for _ in range(_READERS)] if path else [self._writer]
        self._slots = [self._writer, *self._readers] if path else [self._writer]
        self._write_lock = WriteLock(f"{os.path.realpath(path)}-lock") if path else None
        weakref.finalize(self, _release, self._slots, self._write_lock).atexit = False
        with _forking:
            _databases.add(self)

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        slot = next((s for s in self._readers if not s.lock.locked()), self._readers[0])
        return self._use(slot, lambda connection, _: work(connection))

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction(connection: sqlite3.Connection, deadline: float) -> T:
            if self._write_lock and not self._write_lock.acquire(deadline - monotonic()):
                raise self._locked()
            try:
                connection.execute("BEGIN IMMEDIATE")
                result = work(connection)
                connection.commit()
                return result
            except BaseException:
                connection.rollback()
                raise
            finally:
                if self._write_lock:
                    self._write_lock.release()

        return self._use(self._writer, transaction)

    def _use(self, slot: _Slot, work: Callable[[sqlite3.Connection, float], T]) -> T:
        deadline = monotonic() + self._timeout
        if not slot.lock.acquire(timeout=self._timeout):
            raise self._locked()
        try:
            while True:
                try:
                    if slot.connection is None:
                        slot.connection = self._connect()
                    return work(slot.connection, deadline)
                except sqlite3.DatabaseError as error:
                    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                    if code in _HOPELESS:
                        raise ConfigError(f"cannot use {self._name}: {error}") from None
                    if code not in _BUSY:
                        raise StoreUnavailable(f"{self._name} failed: {error}") from error
                    if monotonic() > deadline:
                        raise self._locked() from None
                    sleep(0.002)  # switching to WAL fails without waiting
                except PermissionError as error:
                    raise ConfigError(f"cannot use {self._name}: {error}") from None
        finally:
            slot.lock.release()

    def _locked(self) -> StoreUnavailable:
        return StoreUnavailable(f"{self._name} stayed locked for {self._timeout:g} s")

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise ConfigError(f"tarry needs SQLite 3.35 or later, not {sqlite3.sqlite_version}")
        connection = sqlite3.connect(
            self._path or ":memory:", timeout=0.05, isolation_level=None, check_same_thread=False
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
        self._hold()
        self._let_go()

    def _hold(self) -> None:
        for slot in self._slots:
            slot.lock.acquire()
        if self._path:
            _release(self._slots, self._write_lock)

    def _let_go(self, forked: bool = False) -> None:
        if forked and self._write_lock:
            self._write_lock.after_fork()
        for slot in self._slots:
            slot.lock.release()


def _release(slots: list[_Slot], write_lock: WriteLock | None) -> None:
    for slot in slots:
        slot.close()
    if write_lock:
        write_lock.close()


# A child that inherits an open connection loses commits, even ones made on its own connections.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_held: list[Database] = []
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    _held.extend(_databases)
    for database in _held:
        database._hold()


def _after_fork(forked: bool) -> None:
    while _held:
        _held.pop()._let_go(forked)
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )

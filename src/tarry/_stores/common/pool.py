"""A bounded pool of connections to one server.

A caller that finds no idle connection waits in a queue, and a thread opens a connection for it. The
caller takes whichever comes first: the new connection, or one that another caller returns. So a
process that has a connection keeps working when the server is full or slow to accept.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from tarry._forking import reset_after_fork, start_thread
from tarry._stores.common.turns import Turn, Turns

DEFAULT_SIZE = 10
CLOSE_SPARE_AFTER = 10.0  # seconds idle, for each connection but the last one
CLOSE_LAST_AFTER = 60.0
_RETRY_EVERY = 0.2  # at a full server, when the pool has no connection
_GROW_EVERY = 1.0  # at a full server, when the pool has some


class Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closeable)


class ServerFull(Exception):
    """The server refused a new connection because it has reached a limit on connections."""


class PoolTimeout(Exception):
    """No connection was free by the deadline. `refusal` is what a full server said, if it did."""

    def __init__(self, refusal: str | None) -> None:
        self.refusal = refusal


class _Waiter(Generic[C]):
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.connection: C | None = None
        self.error: Exception | None = None
        self.served = threading.Lock()  # released once `connection` or `error` is set
        self.served.acquire()


class ConnectionPool(Generic[C]):
    """Up to `size` connections, given to callers in order of arrival.

    `size` is None if the user chose none. In a worker's child, callers then also take turns.

    `connect(deadline)` opens one, and raises `ServerFull` if the server accepts no more.
    `check(connection, idle_seconds, deadline)` says whether an idle one still works.
    A connection's `close` must not raise, and may be called twice.
    """

    def __init__(
        self,
        connect: Callable[[float], C],
        size: int | None,
        check: Callable[[C, float, float], bool] | None = None,
    ) -> None:
        self._connect, self._size, self._check = connect, size or DEFAULT_SIZE, check
        self._turns, self._has_default_size = Turns(), size is None
        self._idle: list[tuple[C, float]] = []  # and since when; the most recent is last
        self.after_fork()
        reset_after_fork(self)
        weakref.finalize(self, _close_each, self._idle).atexit = False

    def after_fork(self) -> None:
        self._idle.clear()  # not closed, because that would end the parent's sessions
        self._lock = threading.Lock()
        self._in_use: dict[C, bool] = {}  # and whether to keep it when it comes back
        self._turn_of: dict[C, Turn] = {}
        self._waiters: deque[_Waiter[C]] = deque()
        self._connecting: set[_Waiter[C]] = set()
        self._refusal: str | None = None
        self._retry_at = 0.0
        self._stop_reaper: threading.Event | None = None

    @property
    def _takes_turns(self) -> bool:
        return self._has_default_size and Turns.at_once is not None

    @property
    def starved(self) -> bool:
        """Whether callers are waiting because the server is full and the pool has no connection."""
        return bool(self._refusal is not None and self._waiters and not self._in_use)

    def take(self, deadline: float, extend: Callable[[], float] | None = None) -> C:
        """Return a connection. Pass it to `give` or `discard` afterwards.

        When the deadline passes, `extend` may return a later one. Raises `PoolTimeout`, or
        whatever `connect` raises except `ServerFull`.
        """
        turn = self._turns.take(deadline - monotonic()) if self._takes_turns else None
        try:
            connection = self._take(deadline, extend)
        except BaseException:
            self._turns.end(turn)
            raise
        if turn:
            self._turn_of[connection] = turn
        return connection

    def _take(self, deadline: float, extend: Callable[[], float] | None) -> C:
        while True:
            with self._lock:
                if not self._idle:
                    waiter = _Waiter[C](deadline)
                    self._waiters.append(waiter)
                    break
                connection, since = self._idle.pop()
                self._in_use[connection] = True
            works = False
            try:
                works = not self._check or self._check(connection, monotonic() - since, deadline)
            finally:
                if not works:
                    self.discard(connection)
            if works:
                return connection
        return self._wait(waiter, extend)

    def give(self, connection: C) -> None:
        """Return a connection that is ready for the next caller."""
        turn = self._turn_of.pop(connection, None)
        with self._lock:
            if keep := self._in_use.get(connection):
                self._offer(connection)
        if not keep:
            self.discard(connection)
        self._turns.end(turn)  # only now, or the next caller would open another connection

    def discard(self, connection: C) -> None:
        """Close a connection that was taken, and free its place."""
        if connection not in self._in_use:
            return  # it was taken before a fork, and belongs to the parent
        try:
            connection.close()
        finally:
            with self._lock:
                self._in_use.pop(connection, None)
                self._retry_at = 0.0  # the server can accept one more now
            self._turns.end(self._turn_of.pop(connection, None))
            self._grow()

    def close_idle(self) -> None:
        """Close the connections that nobody is using or waiting for."""
        with self._lock:
            idle = self._idle[:]
            self._idle.clear()
            self._connecting.intersection_update(self._waiters)
            stop = None
            if not any(self._in_use.values()):
                stop, self._stop_reaper = self._stop_reaper, None
        if stop:
            stop.set()
        _close_each(idle)

    def close_all(self) -> None:
        """Close the idle connections now, and the others when they come back. Later calls work."""
        with self._lock:
            self._in_use.update(dict.fromkeys(self._in_use, False))
        self.close_idle()

    def _offer(self, connection: C) -> None:
        """Pass a connection to the first waiter, or keep it as idle. The lock is held."""
        if self._waiters:
            waiter = self._waiters.popleft()
            waiter.connection, self._in_use[connection] = connection, True
            waiter.served.release()
        else:
            self._in_use.pop(connection, None)
            self._idle.append((connection, monotonic()))

    def _wait(self, waiter: _Waiter[C], extend: Callable[[], float] | None) -> C:
        try:
            while True:
                if extend and waiter.deadline <= monotonic():
                    waiter.deadline = extend()
                if (left := waiter.deadline - monotonic()) <= 0:
                    raise PoolTimeout(self._refusal)
                self._grow()
                if waiter.served.acquire(timeout=min(left, _RETRY_EVERY)):
                    break
        except BaseException:
            with self._lock:
                if waiter in self._waiters:
                    self._waiters.remove(waiter)
                self._connecting.discard(waiter)
            if waiter.connection is not None:  # it got a connection just as its wait ended
                self.give(waiter.connection)
            raise
        if waiter.connection is None:
            raise waiter.error or PoolTimeout(None)
        return waiter.connection

    def _grow(self) -> None:
        """Start to open a connection for each waiter that has none coming, as far as allowed."""
        chosen = []
        with self._lock:
            now = monotonic()
            for waiter in self._waiters:
                if len(self._in_use) + len(self._connecting) >= self._size or now < self._retry_at:
                    break
                if self._takes_turns and len(self._connecting) >= len(self._waiters):
                    break  # it gets one that is being opened for a caller who no longer waits
                if waiter not in self._connecting and waiter.deadline > now:
                    self._connecting.add(waiter)
                    chosen.append(waiter)
                    if self._refusal is not None:  # one attempt shows whether it is still full
                        self._retry_at = now + _RETRY_EVERY
        for waiter in chosen:
            # On another thread, because name look-ups and some drivers keep to no deadline.
            if not start_thread("tarry-connect", partial(self._open, waiter)):
                self._open(waiter)

    def _open(self, waiter: _Waiter[C]) -> None:
        try:
            connection = self._connect(waiter.deadline)
        except Exception as error:
            self._failed(waiter, error)
        else:
            self._opened(waiter, connection)
        self._grow()

    def _opened(self, waiter: _Waiter[C], connection: C) -> None:
        stop = None
        with self._lock:
            self._refusal, self._retry_at = None, 0.0
            if wanted := waiter in self._connecting:
                self._connecting.remove(waiter)
                self._offer(connection)
                if self._stop_reaper is None:
                    stop = self._stop_reaper = threading.Event()
        if stop:
            start_thread("tarry-close-idle", partial(_reap, weakref.ref(self), stop))
        if not wanted:
            connection.close()

    def _failed(self, waiter: _Waiter[C], error: Exception) -> None:
        with self._lock:
            self._connecting.discard(waiter)
            if isinstance(error, ServerFull):
                self._refusal = str(error)
                self._retry_at = monotonic() + (_GROW_EVERY if self._in_use else _RETRY_EVERY)
                return
            self._refusal = None
            if waiter in self._waiters:
                self._waiters.remove(waiter)
                waiter.error = error
                waiter.served.release()

    def _close_expired(self, stop: threading.Event) -> bool:
        """Close what has been idle for too long. Return whether the reaper must go on."""
        expired = []
        with self._lock:
            if self._stop_reaper is not stop:
                return False
            idle, now = self._idle, monotonic()
            while idle:
                last = len(idle) + len(self._in_use) == 1
                if now - idle[0][1] < (CLOSE_LAST_AFTER if last else CLOSE_SPARE_AFTER):
                    break
                expired.append(idle.pop(0))
            if not (idle or self._in_use):
                self._stop_reaper = None
        _close_each(expired)
        return self._stop_reaper is stop


def _reap(reference: "weakref.ref[ConnectionPool[Any]]", stop: threading.Event) -> None:
    """Close idle connections, even if the process makes no more calls."""
    while not stop.wait(CLOSE_SPARE_AFTER / 2):
        pool = reference()
        if pool is None or not pool._close_expired(stop):
            return
        del pool  # so that a pool that nobody uses is collected


def _close_each(idle: list[tuple[C, float]]) -> None:
    for connection, _ in idle:
        connection.close()

"""A bounded pool of connections, served in order of arrival, that no caller waits on for ever."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

from tarry._forking import reset_after_fork
from tarry._stores.sql.server.link import Link, Lost, Silent, time_left
from tarry._stores.sql.statements import Statement

# A firewall may forget a quiet connection without telling either end.
_TRUSTED_FOR = 5.0
_PING = (Statement("SELECT 1"),)


class Pool:
    def __init__(self, connect: Callable[[], Link], size: int) -> None:
        self._connect, self._size = connect, size
        self._idle: list[Link] = []
        self.after_fork()
        reset_after_fork(self)
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._free = self._size
        self._waiting: deque[threading.Lock] = deque()
        self._idle.clear()  # dropped, not closed: a goodbye would end the parent's sessions

    def take(self, deadline: float) -> Link:
        self._enter(deadline)
        try:
            return self._reuse(deadline) or self._open(deadline)
        except BaseException:
            self._leave()
            raise

    def give(self, link: Link) -> None:
        link.last_used = monotonic()
        self._idle.append(link)
        self._leave()

    def discard(self, link: Link) -> None:
        try:
            link.close()
        finally:
            self._leave()

    def close_idle(self) -> None:
        _close_all(self._idle)

    def _enter(self, deadline: float) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = threading.Lock()
            turn.acquire()
            self._waiting.append(turn)
        try:
            if not turn.acquire(timeout=time_left(deadline)):
                raise Silent
        except BaseException:
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
                    raise
            self._leave()  # its turn came just as it gave up
            raise

    def _leave(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._free += 1

    def _reuse(self, deadline: float) -> Link | None:
        while link := _pop(self._idle):
            if link.dropped():
                link.close()
                continue
            now = monotonic()
            try:
                if now - link.last_used > _TRUSTED_FOR:
                    link.exchange(_PING, now + min(1.0, (deadline - now) / 4))
                return link
            except Lost:
                link.close()
                self.close_idle()  # the others have been quiet for longer still
            except BaseException:
                link.close()
                raise
        return None

    def _open(self, deadline: float) -> Link:
        """Connect on another thread, as neither name look-ups nor drivers keep to a deadline."""
        left = time_left(deadline)
        opening: Future[Link] = Future()

        def connect() -> None:
            try:
                opening.set_result(self._connect())
            except BaseException as error:
                opening.set_exception(error)

        def close_late(done: Future[Link]) -> None:
            if not done.exception():
                done.result().close()

        try:
            threading.Thread(target=connect, name="tarry-connect", daemon=True).start()
        except RuntimeError:  # no thread starts once the interpreter is exiting
            connect()
        try:
            return opening.result(left)
        except TimeoutError:
            opening.add_done_callback(close_late)
            raise Silent from None


def _pop(links: list[Link]) -> Link | None:
    try:
        return links.pop()
    except IndexError:
        return None


def _close_all(links: list[Link]) -> None:
    while link := _pop(links):
        link.close()

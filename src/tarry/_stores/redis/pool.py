"""A bounded pool of connections, and the rules for sending a request again."""

import contextlib
import os
import queue
import time
from typing import Any

import redis

from tarry._errors import StoreUnavailable
from tarry._forking import reset_after_fork
from tarry._stores.redis.address import Address
from tarry._stores.redis.link import Link
from tarry._stores.redis.scripts import MIGRATE, Argument, Script
from tarry._stores.redis.server import Server

_RESENDS = 2  # of a request whose connection broke
_RECEIPT_MARGIN = 600.0  # how long a receipt outlasts its request, for packets still on their way


class _Seat:
    """The right to one connection. It outlives its links, so it is what signs requests."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex().encode()
        self.requests = 0
        self.link: Link | None = None
        self.era = 0

    def disconnect(self) -> None:
        link, self.link = self.link, None
        if link:
            link.close()


class Pool:
    def __init__(self, address: Address, prefix: bytes, timeout: float, migrate: bool) -> None:
        self.server = Server(address, prefix, migrate)
        self.description = address.description
        self.timeout = timeout
        self._prefix = prefix
        self._size = address.max_connections
        self._keep = b"%d" % min(timeout + _RECEIPT_MARGIN, 1e9)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        # Dropping the parent's links is safe: redis-py shuts a socket only in its own process.
        self._idle: list[_Seat] = []
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(self._size):
            self._permits.put(None)
        self._era = 0  # links from an earlier era are not used again
        self._answered = 0.0

    def run(self, script: Script, *arguments: Argument, since: float | None = None) -> Any:
        """Run a script. `since` is when the caller began to wait, if that was earlier."""
        return self._request(script, arguments, since)

    def ask(self, *command: Argument) -> Any:
        """Send a plain command that is safe to repeat."""
        return self._request(None, command, None)

    def silence(self, since: float) -> float:
        """How long a caller who came at `since` has seen no answer to anyone."""
        return time.monotonic() - max(since, self._answered)

    def close(self) -> None:
        self._era += 1
        seats = []
        with contextlib.suppress(IndexError):
            while True:
                seats.append(self._idle.pop())
        for seat in seats:
            seat.disconnect()

    def _request(
        self, script: Script | None, arguments: tuple[Argument, ...], since: float | None
    ) -> Any:
        since = since or time.monotonic()
        permits, idle = self._permits, self._idle
        while True:
            try:
                permits.get(timeout=max(0.0, self.timeout - self.silence(since)))
                break
            except queue.Empty:
                if self.silence(since) >= self.timeout:
                    raise StoreUnavailable(
                        f"{self.description} did not answer for {self.timeout:g} s"
                    ) from None
        try:
            seat = idle.pop()
        except IndexError:
            seat = _Seat()
        try:
            if script and script.signed:
                seat.requests += 1
                arguments = (seat.name, seat.requests, self._keep, *arguments)
            return self._persist(seat, script, arguments, max(since, self._answered) + self.timeout)
        finally:
            if seat.era != self._era or script is MIGRATE:  # that link skipped the format check
                seat.disconnect()
            idle.append(seat)
            permits.put(None)

    def _persist(
        self, seat: _Seat, script: Script | None, arguments: tuple[Argument, ...], deadline: float
    ) -> Any:
        resends, pause = _RESENDS, 0.005
        if seat.era != self._era:
            seat.disconnect()
        while True:
            try:
                if seat.link is None:
                    seat.era = self._era
                    seat.link = self.server.connect(deadline, migrated=script is not MIGRATE)
                if script:
                    reply = seat.link.run(deadline, script, self._prefix, *arguments)
                else:
                    reply = seat.link.ask(deadline, *arguments)
            except redis.RedisError as error:
                broke = seat.link is not None and isinstance(error, redis.ConnectionError)
                passes = self.server.passes(error)
                if passes or not isinstance(error, redis.ResponseError):
                    # Whatever befell this connection has most likely befallen the idle ones.
                    seat.disconnect()
                    self._era += 1
                if broke and resends:
                    resends -= 1
                elif passes and time.monotonic() + 2 * pause < deadline:
                    time.sleep(pause)
                    pause = min(2 * pause, 0.25)
                else:
                    raise self.server.explain(error) from None
            except BaseException:
                seat.disconnect()  # an interrupt may have left a reply unread
                raise
            else:
                self._answered = time.monotonic()
                return reply

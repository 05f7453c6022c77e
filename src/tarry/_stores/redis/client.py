"""Sending requests over pooled connections, and sending them again when that is safe."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import redis

from tarry._errors import StoreUnavailable
from tarry._forking import reset_after_fork
from tarry._stores.common.pool import ConnectionPool, PoolTimeout
from tarry._stores.redis.config import RedisConfig
from tarry._stores.redis.connection import RedisConnection
from tarry._stores.redis.errors import is_temporary, translate_error
from tarry._stores.redis.scripts import Argument, Script
from tarry._stores.timeouts import call_timeout

_RESENDS = 2  # of a request whose connection broke
_DEDUP_MARGIN = 600.0  # how long a saved reply outlasts its request, for packets that arrive late
# The server is silent while it runs a script. So a very large request gets extra time.
_LARGE_REQUEST = 20_000  # arguments
_SECONDS_PER_ARGUMENT = 30e-6


class _RequestCounter:
    """Numbers the requests of one sender, for `deduplicate` in lua/prelude.lua.

    A sender has one request at a time. It is not tied to a connection, because a request keeps its
    number when it is sent again on a new connection.
    """

    def __init__(self) -> None:
        self.sender = os.urandom(8).hex().encode()
        self.number = 0


class ServerRoute:
    """The way to one server."""

    def __init__(self, connect: Callable[[float], RedisConnection], size: int | None) -> None:
        self.connect = connect
        self._pool = ConnectionPool(connect, size)

    def pool(self, deadline: float) -> ConnectionPool[RedisConnection]:
        return self._pool

    def on_error(self, pool: ConnectionPool[RedisConnection] | None, error: Exception) -> bool:
        """A request has failed. Return whether to wait, if the error is temporary."""
        return True

    @property
    def is_starved(self) -> bool:
        """Whether callers wait because the server is at `maxclients` and the pool is empty."""
        return self._pool.starved

    def close(self) -> None:
        self._pool.close_all()


class RedisClient:
    def __init__(
        self, config: RedisConfig, prefix: bytes, timeout: float, route: ServerRoute
    ) -> None:
        self.route, self.prefix = route, prefix
        self.description = config.description
        self.timeout = timeout
        self._config = config
        self._keep_replies_for = b"%d" % min(timeout + _DEDUP_MARGIN, 1e9)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._idle_counters: list[_RequestCounter] = []
        self._answered_at = 0.0

    def run_script(self, script: Script, *arguments: Argument, since: float | None = None) -> Any:
        """Run a script. `since` is when the caller began to wait, if that was before this call."""
        return self._request(script, self.prefix, arguments, since)

    def execute(self, *command: Argument) -> Any:
        """Send a plain command. It must be safe to repeat."""
        return self._request(None, b"", command, None)

    def now(self) -> float:
        seconds, microseconds = self.execute(b"TIME")
        return int(seconds) + int(microseconds) / 1e6

    def last_answer(self, since: float) -> float:
        """When the server last answered any thread, or `since` if that is later."""
        return max(since, self._answered_at)

    def _request(
        self,
        script: Script | None,
        key: bytes,
        arguments: Sequence[Argument],
        since: float | None,
    ) -> Any:
        began, timeout = since or time.monotonic(), call_timeout(self.timeout)
        extra = max(0, len(arguments) - _LARGE_REQUEST) * _SECONDS_PER_ARGUMENT

        def latest_deadline() -> float:
            return self.last_answer(began) + timeout

        counters, counter = self._idle_counters, None
        resends, pause, deadline = _RESENDS, 0.005, 0.0
        try:
            while True:
                pool, connection = None, None
                try:
                    pool = self.route.pool(deadline or latest_deadline())
                    if deadline:
                        connection = pool.take(deadline)
                    else:  # the first wait lasts for as long as the server answers other threads
                        try:
                            connection = pool.take(latest_deadline(), latest_deadline)
                        finally:
                            deadline = latest_deadline() + extra
                    if script is None:
                        reply = connection.execute(deadline, *arguments)
                    else:
                        if script.deduplicated and counter is None:
                            counter = _next_request(counters)
                            request_id = counter.sender, counter.number, self._keep_replies_for
                            arguments = (*request_id, *arguments)
                        reply = connection.run_script(deadline, script, key, *arguments)
                except PoolTimeout as error:
                    self.route.on_error(pool, error)
                    raise self._timed_out(error, timeout) from None
                except redis.RedisError as error:
                    temporary = is_temporary(self._config, error)
                    if pool and connection:
                        if temporary or not isinstance(error, redis.ResponseError):
                            pool.close_all()  # the other connections probably have the same problem
                        pool.give(connection)
                    if connection and resends and isinstance(error, redis.ConnectionError):
                        resends -= 1
                    elif (
                        self.route.on_error(pool, error)
                        and temporary
                        and time.monotonic() + 2 * pause < deadline
                    ):
                        time.sleep(pause)
                        pause = min(2 * pause, 0.25)
                    else:
                        raise translate_error(self._config, error) from None
                except BaseException:
                    if pool and connection:
                        pool.discard(connection)  # an interrupt may have left a reply unread
                    raise
                else:
                    self._answered_at = time.monotonic()
                    pool.give(connection)
                    return reply
        finally:
            if counter:
                counters.append(counter)

    def _timed_out(self, error: PoolTimeout, timeout: float) -> StoreUnavailable:
        if error.refusal is None:
            return StoreUnavailable(f"{self.description} did not answer for {timeout:g} s")
        return StoreUnavailable(
            f"{self.description} refused new connections for {timeout:g} s: {error.refusal}"
        )


def _next_request(idle: list[_RequestCounter]) -> _RequestCounter:
    try:
        counter = idle.pop()
    except IndexError:
        counter = _RequestCounter()
    counter.number += 1
    return counter

"""One connection to a server. This is the only module that uses a private attribute of redis-py."""

import contextlib
import socket
import time
from typing import Any

import hiredis
import redis
from redis.exceptions import NoScriptError

from tarry._stores.redis.config import Node, RedisConfig
from tarry._stores.redis.scripts import Argument, Script


class RedisConnection:
    """A connection on which every wait ends by a deadline.

    It uses redis-py's connection without its client. The client has no deadlines, and it sends a
    request again by its own rules.
    """

    def __init__(self, config: RedisConfig, node: Node, deadline: float) -> None:
        self._timeout = time_left(deadline)
        options: dict[str, Any] = {
            "db": config.db, "protocol": 2, "client_name": config.client_name,
            "socket_timeout": self._timeout, "socket_connect_timeout": self._timeout,
            **config.login,
        }  # fmt: skip
        kind: Any
        if config.socket_path:
            kind, options["path"] = redis.UnixDomainSocketConnection, config.socket_path
        else:
            kind = redis.Connection if config.tls is None else redis.SSLConnection
            options.update(config.tls or {}, host=node[0], port=node[1], socket_keepalive=True)
        self._connection = kind(**options)
        self._connection.connect()
        # redis-py 6 has no public way to change the timeout of an open connection.
        self._socket: socket.socket = self._connection._sock

    def execute(self, deadline: float, *command: Argument) -> Any:
        self.send(deadline, *command)
        return self._connection.read_response()

    def run_script(self, deadline: float, script: Script, key: bytes, *arguments: Argument) -> Any:
        """`key` is the script's only key. It has none if that is empty."""
        keys = (b"1", key) if key else (b"0",)
        try:
            return self.execute(deadline, b"EVALSHA", script.sha, *keys, *arguments)
        except NoScriptError:
            return self.execute(deadline, b"EVAL", script.source, *keys, *arguments)

    def send(self, deadline: float, *command: Argument) -> None:
        # redis-py's own packer is slower, because it loops over the arguments in Python.
        packed = [hiredis.pack_command(command)]  # type: ignore[arg-type]
        left = time_left(deadline)
        if abs(left - self._timeout) > 0.02:  # setting it is a system call
            self._socket.settimeout(left)
            self._timeout = left
        self._connection.send_packed_command(packed, check_health=False)

    def receive(self, seconds: float) -> Any:
        """Return the next pub/sub message, or None if none arrives in `seconds`."""
        return self._connection.read_response() if self._connection.can_read(seconds) else None

    def interrupt(self) -> None:
        """Make another thread's `receive` fail now."""
        with contextlib.suppress(OSError):
            # Not the TLS socket's own method, which discards state that the other thread uses.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        # In a forked child, redis-py closes only the child's copy of the socket.
        self._connection.disconnect()


def time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise redis.TimeoutError("Timeout waiting for the server")
    return left

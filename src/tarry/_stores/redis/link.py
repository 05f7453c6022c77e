"""One connection, on which every wait ends by a deadline."""

import contextlib
import socket
import time
from typing import Any

import hiredis
import redis
from redis.exceptions import NoScriptError

from tarry._stores.redis.address import Node
from tarry._stores.redis.scripts import Argument, Script


class Link:
    """redis-py's clients are left out: they retry by their own rules and know no deadline."""

    def __init__(
        self, node: Node, deadline: float, tls: dict[str, Any] | None, **login: Any
    ) -> None:
        self._patience = _left(deadline)
        kind: Any = redis.Connection if tls is None else redis.SSLConnection
        self._connection = kind(
            host=node[0], port=node[1], protocol=2, socket_keepalive=True,
            socket_timeout=self._patience, socket_connect_timeout=self._patience,
            **login, **tls or {},
        )  # fmt: skip
        self._connection.connect()
        # redis-py has no public way to change the timeout of an open connection.
        self._socket: socket.socket = self._connection._sock

    def ask(self, deadline: float, *command: Argument) -> Any:
        self.send(deadline, *command)
        return self._connection.read_response()

    def run(self, deadline: float, script: Script, *arguments: Argument) -> Any:
        try:
            return self.ask(deadline, b"EVALSHA", script.sha, b"1", *arguments)
        except NoScriptError:
            return self.ask(deadline, b"EVAL", script.source, b"1", *arguments)

    def send(self, deadline: float, *command: Argument) -> None:
        # redis-py's packer first goes over each argument in Python. The stub wants a tuple of one.
        packed = [hiredis.pack_command(command)]  # type: ignore[arg-type]
        left = _left(deadline)
        if abs(left - self._patience) > 0.02:  # setting it is a system call
            self._socket.settimeout(left)
            self._patience = left
        self._connection.send_packed_command(packed, check_health=False)

    def receive(self, seconds: float) -> Any:
        """The next message, or None if there is none for `seconds`."""
        return self._connection.read_response() if self._connection.can_read(seconds) else None

    def interrupt(self) -> None:
        """Make another thread's `receive` fail now."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.disconnect()


def _left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise redis.TimeoutError("Timeout waiting for the server")
    return left

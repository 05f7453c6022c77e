"""Notifications between processes, by NOTIFY and LISTEN.

NOTIFY holds a server-wide lock until its transaction commits. So it is never part of a transaction
that writes: a background thread sends it afterwards.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from time import monotonic

import msgspec

from tarry._stores.common.notifier import Notification, ServerNotifier, Subscription
from tarry._stores.common.pool import ServerFull
from tarry._stores.sql.postgres.connection import PostgresConnection
from tarry._stores.sql.server.connection import ConnectionLost, wait_for_socket
from tarry._stores.sql.statements import Statement

_NOTIFY = "SELECT 1 FROM unnest(?::text[]) AS payload, pg_notify(?, payload)"
_PING_EVERY = 3.0
_decode = msgspec.json.Decoder(tuple[str, str, str]).decode


class PostgresNotifier(ServerNotifier):
    """Sends through the pool, and listens on one connection of its own.

    It gives that connection up while `pool_starved()`: jobs need it more, and workers also poll.
    """

    def __init__(
        self,
        channel: str,
        execute: Callable[[Statement], object],
        connect: Callable[[], PostgresConnection],
        pool_starved: Callable[[], bool],
        timeout: float,
    ) -> None:
        super().__init__(ConnectionLost, ServerFull)
        self._channel, self._execute, self._connect = channel, execute, connect
        self._pool_starved = pool_starved
        self._ping_every = min(_PING_EVERY, timeout)

    def _send(self, notifications: Sequence[Notification]) -> None:
        origin = self.origin.hex()
        payloads = [msgspec.json.encode((origin, *each)).decode() for each in notifications]
        self._execute(Statement(_NOTIFY, (payloads, self._channel)))

    def _receive(self, subscription: Subscription) -> None:
        if self._pool_starved():
            return
        with closing(self._connect()) as connection:
            if not connection.direct:
                # Behind a pooler, LISTEN would stay on a connection that others get next.
                subscription.ended.set()
                return
            self._run(connection, f'LISTEN "{self._channel}"')
            subscription.connected()
            answered_at = monotonic()
            while subscription.active and not self._pool_starved():
                for payload in connection.notifications():
                    self._deliver(payload)
                if wait_for_socket(connection.fileno(), 0.25):
                    answered_at = monotonic()
                elif monotonic() - answered_at > self._ping_every:
                    self._run(connection, "SELECT 1")
                    answered_at = monotonic()
            subscription.retry_after = 1.0  # long enough for the pool to take the free place

    def _run(self, connection: PostgresConnection, sql: str) -> None:
        connection.exchange([Statement(sql)], monotonic() + self._ping_every)

    def _deliver(self, payload: bytes) -> None:
        with suppress(msgspec.DecodeError):  # anyone may notify any channel
            origin, channel, message = _decode(payload)
            if origin != self.origin.hex():
                self.dispatch(channel, message)

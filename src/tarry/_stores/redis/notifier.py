"""Notifications between processes, over one pub/sub channel for each namespace."""

import contextlib
import time
from collections.abc import Sequence

import msgspec
import redis

from tarry._stores.common.notifier import Notification, ServerNotifier, Subscription
from tarry._stores.common.pool import ServerFull
from tarry._stores.redis.client import RedisClient

_PING_EVERY = 1.0

_decode = msgspec.msgpack.Decoder(tuple[bytes, list[tuple[str, str]]]).decode


class RedisNotifier(ServerNotifier):
    """Sends through the pool, and listens on one connection of its own.

    It gives that connection up when the pool can get none. Workers also poll, so jobs still run.
    """

    def __init__(self, client: RedisClient, channel: bytes) -> None:
        super().__init__(redis.RedisError, ServerFull, msgspec.DecodeError)
        self._client = client
        self._channel = channel

    def arguments(self, notifications: Sequence[Notification]) -> tuple[bytes, bytes]:
        """The arguments of the PUBLISH command that sends these."""
        return self._channel, msgspec.msgpack.encode((self.origin, notifications))

    def _send(self, notifications: Sequence[Notification]) -> None:
        self._client.execute(b"PUBLISH", *self.arguments(notifications))

    def _receive(self, subscription: Subscription) -> None:
        route = self._client.route
        if route.is_starved:
            return
        with contextlib.closing(route.connect(self._deadline())) as connection:
            subscription.interrupt = connection.interrupt
            connection.execute(self._deadline(), b"SUBSCRIBE", self._channel)
            subscription.connected()
            deadline = self._deadline() + _PING_EVERY
            while subscription.active and not route.is_starved:
                message = connection.receive(min(_PING_EVERY, self._client.timeout / 4))
                if message is None:
                    # This raises when no ping has been answered by the deadline.
                    connection.send(deadline, b"PING")
                    continue
                deadline = self._deadline() + _PING_EVERY
                if message[0] == b"message":
                    self._deliver(message[2])
            subscription.retry_after = 1.0  # long enough for the pool to take the free place

    def _deliver(self, packed: bytes) -> None:
        origin, notifications = _decode(packed)
        if origin != self.origin:
            for channel, message in notifications:
                self.dispatch(channel, message)

    def _deadline(self) -> float:
        return time.monotonic() + self._client.timeout

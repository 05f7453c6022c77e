"""One connection to RabbitMQ. The thread that uses it does its I/O. Every wait has a deadline."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import pika
from pika.adapters.select_connection import IOLoop
from pika.channel import Channel
from pika.exceptions import ChannelClosedByBroker

from tarry._brokers.contract import Broker
from tarry._brokers.rabbitmq.pika_internals import abort, muted, root_cause
from tarry._errors import TarryError

# By default RabbitMQ 4 deletes a message after 20 deliveries. There -1 means no limit, but on 3.10
# it means one delivery. A huge number works on both.
_QUEUE_ARGUMENTS = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}
_NOT_FOUND = 404
_REFUSALS = ("ACCESS_REFUSED", "NOT_ALLOWED", "CERTIFICATE_VERIFY_FAILED")


def _do_nothing(*_: object) -> None:
    pass


class AmqpConnection:
    @muted()
    def __init__(self, broker: Broker, parameters: pika.URLParameters, deadline: float) -> None:
        self._broker, self._pid = broker, os.getpid()
        self._lost: BaseException | None = None
        self._closed: dict[int, BaseException] = {}
        self.blocked = ""  # reason the broker accepts no publishes, if it has said so
        self._loop = IOLoop()
        self._loop.activate_poller()
        self._connection = connection = pika.SelectConnection(
            parameters, None, self._on_lost, self._on_lost, custom_ioloop=self._loop
        )
        connection.add_on_connection_blocked_callback(self._on_blocked)
        connection.add_on_connection_unblocked_callback(self._on_blocked)
        try:
            self._wait_until(lambda: connection.is_open, deadline)
        except BaseException:
            self.close(0)
            raise

    def _on_lost(self, _connection: object, error: BaseException) -> None:
        self._lost = error

    def _on_blocked(self, _connection: object, frame: Any) -> None:
        self.blocked = getattr(frame.method, "reason", "")

    def _on_channel_closed(self, channel: Channel, reason: BaseException) -> None:
        self._closed[channel.channel_number] = reason

    def _error(self, cause: BaseException) -> TarryError:
        text = root_cause(cause)
        if any(refusal in text for refusal in _REFUSALS):
            return self._broker.refused(text)
        return self._broker.unavailable(text)

    def check(self, channel: Channel | None = None) -> None:
        """Raise if the connection, or the given channel, has been closed."""
        if self._lost:
            raise self._error(self._lost)
        if channel and channel.is_closed:
            raise self._error(self._closed[channel.channel_number])

    def wake(self) -> None:
        """End the current `poll` early. This is the only method that other threads may call."""
        self._loop.add_callback_threadsafe(_do_nothing)

    def poll(self, wait: float) -> None:
        """Do the pending I/O. If there is none, wait up to `wait` seconds for some."""
        timer = self._loop.call_later(max(wait, 0), _do_nothing)
        with muted():
            self._loop.poll()
            self._loop.process_timeouts()
        self._loop.remove_timeout(timer)

    def _wait_until(self, condition: Callable[[], object], deadline: float) -> None:
        while True:
            self.check()
            if condition():
                return
            if (left := deadline - monotonic()) <= 0:
                reason = self.blocked and f" ({self.blocked})"
                raise self._broker.unavailable(f"no answer in {self._broker.timeout:g} s{reason}")
            self.poll(left)

    def channel(self, deadline: float) -> Channel:
        self.check()
        channel = self._connection.channel()
        self._closed.pop(channel.channel_number, None)  # pika reuses channel numbers
        channel.add_on_close_callback(self._on_channel_closed)
        self._wait_until(lambda: channel.is_open or channel.is_closed, deadline)
        self.check(channel)
        return channel

    @muted()
    def close_channel(self, channel: Channel) -> None:
        if channel.is_open:
            channel.close()

    def call(self, channel: Channel, request: Callable[..., object], deadline: float) -> Any:
        """Call one of a channel's methods, and return the broker's reply."""
        self.check(channel)
        replies: list[Any] = []
        request(callback=replies.append)
        self._wait_until(lambda: replies or channel.is_closed, deadline)
        self.check(channel)
        return replies[0].method

    def count(self, name: str, deadline: float) -> int | None:
        """Count the ready messages in a queue. Returns None if the queue doesn't exist."""
        channel = self.channel(deadline)
        try:
            reply = self.call(channel, partial(channel.queue_declare, name, passive=True), deadline)
        except TarryError:
            reason = self._closed.get(channel.channel_number)
            if isinstance(reason, ChannelClosedByBroker) and reason.reply_code == _NOT_FOUND:
                return None
            raise
        self.close_channel(channel)
        return int(reply.message_count)

    def declare(self, channel: Channel, name: str, deadline: float) -> None:
        """Declare a queue if it is missing. Declaring it again with other arguments would fail."""
        if self.count(name, deadline) is None:
            request = partial(channel.queue_declare, name, durable=True, arguments=_QUEUE_ARGUMENTS)
            self.call(channel, request, deadline)

    @muted()
    def close(self, timeout: float) -> None:
        """Close cleanly, so that acknowledgements arrive. After `timeout`, close by force."""
        if self._pid != os.getpid():
            return  # the socket belongs to the parent process
        connection = self._connection
        if not self._lost and not connection.is_closing:
            connection.close()
        with contextlib.suppress(TarryError):
            self._wait_until(lambda: False, monotonic() + timeout)
        if not self._lost:
            abort(connection)
        with contextlib.suppress(TarryError):
            self._wait_until(lambda: False, monotonic() + 1)
        self._loop.deactivate_poller()
        self._loop.close()

"""One connection, driven by the one thread that uses it, with a deadline on every wait."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any

import pika
from pika.adapters.select_connection import IOLoop
from pika.channel import Channel
from pika.exceptions import ChannelClosedByBroker, ConnectionOpenAborted

from tarry._brokers.contract import Broker
from tarry._errors import ConfigError, TarryError

# RabbitMQ 4 drops a message after 20 deliveries. Its "-1" for no limit means one delivery on 3.10.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}
_NOT_FOUND = 404
_REFUSALS = ("ACCESS_REFUSED", "NOT_ALLOWED", "CERTIFICATE_VERIFY_FAILED")

_here = threading.local()


def _is_news(record: logging.LogRecord) -> bool:
    """pika logs pages about each failure of a link, which tarry reports in one line."""
    discarded = record.name == "pika.channel" and record.levelno >= logging.ERROR
    return discarded or not getattr(_here, "quiet", False)


for _name in list(logging.root.manager.loggerDict):
    if _name.startswith("pika."):
        logging.getLogger(_name).addFilter(_is_news)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before, _here.quiet = getattr(_here, "quiet", False), True
    try:
        yield
    finally:
        _here.quiet = before


def _nothing(*_: object) -> None:
    pass


def _explain(error: BaseException) -> str:
    """pika wraps the cause of a failed connection three deep."""
    for inner in (*error.args[:1], *getattr(error, "exceptions", ())[-1:]):
        if isinstance(inner, BaseException):
            return _explain(inner)
    return repr(getattr(error, "exception", error))


class Link:
    @_quietly()
    def __init__(self, broker: Broker, parameters: pika.URLParameters, deadline: float) -> None:
        self._broker = broker
        self._lost: BaseException | None = None
        self._closed: dict[int, BaseException] = {}
        self.blocked = ""
        self._loop = IOLoop()
        self._loop.activate_poller()
        self._connection = connection = pika.SelectConnection(
            parameters, None, self._on_lost, self._on_lost, custom_ioloop=self._loop
        )
        connection.add_on_connection_blocked_callback(self._on_blocked)
        connection.add_on_connection_unblocked_callback(self._on_blocked)
        try:
            self._await(lambda: connection.is_open, deadline)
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
        text = _explain(cause)
        if any(refusal in text for refusal in _REFUSALS):
            return ConfigError(f"the broker {self._broker.description} refused: {text}")
        return self._broker.unavailable(text)

    def check(self, channel: Channel | None = None) -> None:
        if self._lost:
            raise self._error(self._lost)
        if channel and channel.is_closed:
            raise self._error(self._closed[channel.channel_number])

    def wake(self) -> None:
        """End the current `turn` early. The only method that other threads may call."""
        self._loop.add_callback_threadsafe(_nothing)

    def turn(self, wait: float) -> None:
        """Handle what the socket has, waiting at most `wait` seconds for anything to happen."""
        timer = self._loop.call_later(max(wait, 0), _nothing)
        with _quietly():
            self._loop.poll()
            self._loop.process_timeouts()
        self._loop.remove_timeout(timer)

    def _await(self, condition: Callable[[], object], deadline: float) -> None:
        while True:
            self.check()
            if condition():
                return
            if (left := deadline - monotonic()) <= 0:
                why = self.blocked and f" ({self.blocked})"
                raise self._broker.unavailable(f"no answer in {self._broker.timeout:g} s{why}")
            self.turn(left)

    def channel(self, deadline: float) -> Channel:
        self.check()
        channel = self._connection.channel()
        self._closed.pop(channel.channel_number, None)  # numbers are used again
        channel.add_on_close_callback(self._on_channel_closed)
        self._await(lambda: channel.is_open or channel.is_closed, deadline)
        self.check(channel)
        return channel

    @_quietly()
    def drop(self, channel: Channel) -> None:
        channel.close()

    def ask(self, channel: Channel, request: Callable[..., object], deadline: float) -> Any:
        """Call one of a channel's methods, and return the broker's reply."""
        self.check(channel)
        replies: list[Any] = []
        request(callback=replies.append)
        self._await(lambda: replies or channel.is_closed, deadline)
        self.check(channel)
        return replies[0].method

    def count(self, name: str, deadline: float) -> int | None:
        """How many messages are ready in a queue, or None if it doesn't exist."""
        channel = self.channel(deadline)
        try:
            reply = self.ask(channel, partial(channel.queue_declare, name, passive=True), deadline)
        except TarryError:
            reason = self._closed.get(channel.channel_number)
            if isinstance(reason, ChannelClosedByBroker) and reason.reply_code == _NOT_FOUND:
                return None
            raise
        self.drop(channel)
        return int(reply.message_count)

    def declare(self, channel: Channel, name: str, deadline: float) -> None:
        """A queue that exists is used as it is: declaring it with other arguments would fail."""
        if self.count(name, deadline) is None:
            request = partial(channel.queue_declare, name, durable=True, arguments=_QUORUM)
            self.ask(channel, request, deadline)

    @_quietly()
    def close(self, patience: float) -> None:
        """Close in good order, so that acknowledgements arrive, or after `patience` by force."""
        connection = self._connection
        if not self._lost and not connection.is_closing:
            connection.close()
        with contextlib.suppress(TarryError):
            self._await(lambda: False, monotonic() + patience)
        if not self._lost and connection._opened:  # pika has no public way to abandon a connection
            connection._terminate_stream(ConnectionOpenAborted())
        with contextlib.suppress(TarryError):
            self._await(lambda: False, monotonic() + 1)
        self._loop.deactivate_poller()
        self._loop.close()

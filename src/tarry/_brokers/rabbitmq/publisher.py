"""One connection that publishes for the whole process, and waits for confirmations."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from time import monotonic
from typing import Any

import pika
from pika.channel import Channel

from tarry._brokers.contract import Broker, uncancellable_future
from tarry._brokers.rabbitmq.connection import AmqpConnection
from tarry._errors import BrokerUnavailable
from tarry._forking import Joinable, start_thread

# A publish is repeated after a lost connection or a deleted queue. A second copy does no harm.
_MAX_TRIES = 3
_HEARTBEAT_POLL_INTERVAL = 0.5
# While another client creates a quorum queue, the queue is visible but refuses messages. So for a
# short time after we first see a queue, a refused publish is repeated.
_NEW_QUEUE_GRACE = 2.0
_NEW_QUEUE_PAUSE = 0.1


@dataclass(slots=True)
class _PendingPublish:
    name: str
    id: str
    body: bytes
    deadline: float
    future: Future[None]
    tries: int = 0


class Publisher:
    """Publishes for all threads. One thread at a time does the I/O.

    A caller that is going to wait anyway does the I/O itself, which saves two thread switches.
    Otherwise the publisher's own thread does it. That thread also sends heartbeats until `close`.
    """

    def __init__(self, broker: Broker, connect: Callable[[float], AmqpConnection]) -> None:
        self._broker, self._connect = broker, connect
        self._changed = threading.Condition()
        self._thread: Joinable | None = None
        self._io_in_progress = self._closing = False
        self._waiting: deque[_PendingPublish] = deque()
        self._connection: AmqpConnection | None = None
        # Only the thread that does the I/O uses these. They are reset for each connection.
        self._channel: Channel | None = None
        self._tag = 0
        self._sent: dict[int, _PendingPublish] = {}
        self._declared: dict[str, float] = {}
        self._paused_until = 0.0
        self._returned: set[str] = set()

    def publish(self, name: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        future = uncancellable_future()
        message = _PendingPublish(
            name, message_id, body, monotonic() + self._broker.timeout, future
        )
        with self._changed:
            self._waiting.append(message)
            if self._thread is None:
                self._thread = start_thread("tarry publisher", self._run)
            if self._io_in_progress:
                if self._connection:
                    self._connection.wake()
                return future
            if self._thread and not may_block:
                self._changed.notify()
                return future
            self._io_in_progress = True
        self._do_io_until(future.done)
        return future

    def close(self) -> None:
        """Wait until every publish is confirmed or has timed out, and then disconnect."""
        with self._changed:
            thread = self._thread
            self._closing = thread is not None
            self._changed.notify()
        if thread:
            thread.join(2 * self._broker.timeout)

    def _is_idle(self) -> bool:
        return not (self._waiting or self._sent)

    def _needs_thread(self) -> bool:
        return not self._io_in_progress and (self._closing or not self._is_idle())

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._needs_thread, _HEARTBEAT_POLL_INTERVAL)
                if self._io_in_progress:
                    continue
                if self._closing and self._is_idle() and not self._connection:
                    self._thread, self._closing = None, False
                    return
                self._io_in_progress = True
            self._do_io_until(self._is_idle)

    def _do_io_until(self, done: Callable[[], bool]) -> None:
        try:
            self._step()
            while not done():
                self._step()
            if self._closing and self._is_idle():
                self._disconnect(self._broker.timeout)
        except BaseException:  # such as Ctrl-C, which leaves the connection in an unknown state
            self._fail(self._broker.unavailable("a publish was interrupted"))
            raise
        finally:
            with self._changed:
                self._io_in_progress = False
                if self._needs_thread():
                    self._changed.notify()

    def _step(self) -> None:
        if self._connection is None and self._waiting:
            try:
                self._connection = self._connect(self._waiting[0].deadline)
            except Exception as error:
                while self._waiting:
                    self._waiting.popleft().future.set_exception(error)
        try:
            if self._connection:
                self._exchange(self._connection)
        except Exception as error:
            self._fail(error)

    def _exchange(self, connection: AmqpConnection) -> None:
        if (pause := self._paused_until - monotonic()) > 0:
            connection.poll(pause)
            connection.check(self._channel)
            return
        while self._waiting:
            channel = self._channel or self._open_channel(connection, self._waiting[0].deadline)
            self._tag += 1
            self._sent[self._tag] = message = self._waiting.popleft()
            self._send(connection, channel, message)
        oldest = next(iter(self._sent.values()), None)
        if oldest and oldest.deadline <= monotonic():
            raise self._broker.unconfirmed(
                oldest.name.removeprefix(self._broker.prefix), connection.blocked
            )
        connection.poll(oldest.deadline - monotonic() if oldest else 0)
        connection.check(self._channel)

    def _open_channel(self, connection: AmqpConnection, deadline: float) -> Channel:
        self._channel = channel = connection.channel(deadline)
        channel.add_on_return_callback(self._on_return)
        connection.call(channel, partial(channel.confirm_delivery, self._on_confirm), deadline)
        return channel

    def _fail(self, error: Exception) -> None:
        with self._changed:
            unconfirmed = [*self._sent.values(), *self._waiting]
            self._waiting.clear()
            self._sent.clear()
            for message in unconfirmed:
                self._retry(message, error)
        self._disconnect(0)

    def _retry(self, message: _PendingPublish, error: Exception) -> None:
        message.tries += 1
        retryable = isinstance(error, BrokerUnavailable) and monotonic() < message.deadline
        if retryable and message.tries < _MAX_TRIES:
            self._waiting.append(message)
        else:
            message.future.set_exception(error)

    def _disconnect(self, timeout: float) -> None:
        with self._changed:
            connection, self._connection = self._connection, None
        if connection:
            connection.close(timeout)
        self._channel, self._tag, self._declared, self._returned = None, 0, {}, set()

    def _send(self, connection: AmqpConnection, channel: Channel, message: _PendingPublish) -> None:
        if message.name not in self._declared:
            connection.declare(channel, message.name, message.deadline)
            self._declared[message.name] = monotonic()
        connection.check(channel)
        properties = pika.BasicProperties(
            content_type="application/json", delivery_mode=2, message_id=message.id
        )
        # Without `mandatory`, a message for a queue that was deleted is confirmed and dropped.
        channel.basic_publish("", message.name, message.body, properties, mandatory=True)

    def _on_return(self, _channel: Channel, method: Any, properties: Any, _body: bytes) -> None:
        self._declared.pop(method.routing_key, None)
        self._returned.add(properties.message_id)  # its confirmation is still to come

    def _on_confirm(self, frame: Any) -> None:
        reply = frame.method
        last = reply.delivery_tag
        for tag in list(takewhile(last.__ge__, self._sent)) if reply.multiple else [last]:
            if (message := self._sent.pop(tag, None)) is None:
                continue  # it has already failed, and the connection is closing
            if message.id in self._returned:
                self._returned.remove(message.id)
                self._retry(message, self._broker.unavailable(f"it has no queue {message.name}"))
            elif isinstance(reply, pika.spec.Basic.Ack):
                message.future.set_result(None)
            elif monotonic() < self._grace_ends_at(message):
                self._paused_until = monotonic() + _NEW_QUEUE_PAUSE
                self._waiting.append(message)
            else:
                reason = f"the queue {message.name} refused the message, and may be full"
                message.future.set_exception(self._broker.unavailable(reason))

    def _grace_ends_at(self, message: _PendingPublish) -> float:
        declared = self._declared.get(message.name, -_NEW_QUEUE_GRACE)
        return min(declared + _NEW_QUEUE_GRACE, message.deadline - 2 * _NEW_QUEUE_PAUSE)

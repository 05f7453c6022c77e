"""One connection that publishes for the whole process, and matches confirmations."""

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

from tarry._brokers.contract import Broker, promise
from tarry._brokers.rabbitmq.link import Link
from tarry._errors import BrokerUnavailable

_TRIES = 3  # a lost connection or a deleted queue is worth another; a second copy does no harm
_TEND_EVERY = 0.5
# A quorum queue that another client is creating is visible before it can take messages.
_YOUNG_FOR, _YOUNG_PAUSE = 2.0, 0.1


@dataclass(slots=True)
class _Sending:
    name: str
    id: str
    body: bytes
    deadline: float
    future: Future[None]
    tries: int = 0


class Publisher:
    """One thread at a time drives the connection, for everyone.

    A caller that would only wait does so itself, which saves two thread switches. Otherwise it is
    the publisher's own thread, which also keeps up heartbeats until `close`.
    """

    def __init__(self, broker: Broker, connect: Callable[[float], Link]) -> None:
        self._broker, self._connect = broker, connect
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._driven = self._closing = False
        self._waiting: deque[_Sending] = deque()
        self._link: Link | None = None
        # These belong to the driver, and to the current connection.
        self._channel: Channel | None = None
        self._tag = 0
        self._sent: dict[int, _Sending] = {}
        self._declared: dict[str, float] = {}
        self._paused_until = 0.0
        self._returned: set[str] = set()

    def publish(self, name: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        future = promise()
        sending = _Sending(name, message_id, body, monotonic() + self._broker.timeout, future)
        with self._changed:
            self._waiting.append(sending)
            if self._thread is None:
                self._thread = threading.Thread(target=self._live, name="tarry publisher")
                self._thread.daemon = True
                self._thread.start()
            if self._driven:
                if self._link:
                    self._link.wake()
                return future
            if not may_block:
                self._changed.notify()
                return future
            self._driven = True
        self._drive(future.done)
        return future

    def close(self) -> None:
        """Wait for what has been published to be confirmed, or to time out."""
        with self._changed:
            thread = self._thread
            self._closing = thread is not None
            self._changed.notify()
        if thread:
            thread.join(2 * self._broker.timeout)

    def _is_idle(self) -> bool:
        return not (self._waiting or self._sent)

    def _is_called_for(self) -> bool:
        return not self._driven and (self._closing or not self._is_idle())

    def _live(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._is_called_for, _TEND_EVERY)
                if self._driven:
                    continue
                if self._closing and self._is_idle() and not self._link:
                    self._thread, self._closing = None, False
                    return
                self._driven = True
            self._drive(self._is_idle)

    def _drive(self, done: Callable[[], bool]) -> None:
        try:
            self._turn()
            while not done():
                self._turn()
            if self._closing and self._is_idle():
                self._disconnect(self._broker.timeout)
        except BaseException:  # such as Ctrl-C, which leaves the connection in an unknown state
            self._fail(self._broker.unavailable("a publish was interrupted"))
            raise
        finally:
            with self._changed:
                self._driven = False
                if self._is_called_for():
                    self._changed.notify()

    def _turn(self) -> None:
        if self._link is None and self._waiting:
            try:
                self._link = self._connect(self._waiting[0].deadline)
            except Exception as error:
                while self._waiting:
                    self._waiting.popleft().future.set_exception(error)
        try:
            if self._link:
                self._exchange(self._link)
        except Exception as error:
            self._fail(error)

    def _exchange(self, link: Link) -> None:
        if (pause := self._paused_until - monotonic()) > 0:
            link.turn(pause)
            link.check(self._channel)
            return
        while self._waiting:
            channel = self._channel or self._open_channel(link, self._waiting[0].deadline)
            self._tag += 1
            self._sent[self._tag] = sending = self._waiting.popleft()
            self._send(link, channel, sending)
        oldest = next(iter(self._sent.values()), None)
        if oldest and oldest.deadline <= monotonic():
            raise self._broker.unconfirmed(link.blocked)
        link.turn(oldest.deadline - monotonic() if oldest else 0)
        link.check(self._channel)

    def _open_channel(self, link: Link, deadline: float) -> Channel:
        self._channel = channel = link.channel(deadline)
        channel.add_on_return_callback(self._on_return)
        link.ask(channel, partial(channel.confirm_delivery, self._on_confirm), deadline)
        return channel

    def _fail(self, error: Exception) -> None:
        with self._changed:
            unconfirmed = [*self._sent.values(), *self._waiting]
            self._waiting.clear()
            self._sent.clear()
            for sending in unconfirmed:
                self._retry(sending, error)
        self._disconnect(0)

    def _retry(self, sending: _Sending, error: Exception) -> None:
        sending.tries += 1
        hopeful = isinstance(error, BrokerUnavailable) and monotonic() < sending.deadline
        if hopeful and sending.tries < _TRIES:
            self._waiting.append(sending)
        else:
            sending.future.set_exception(error)

    def _disconnect(self, patience: float) -> None:
        with self._changed:
            link, self._link = self._link, None
        if link:
            link.close(patience)
        self._channel, self._tag, self._declared, self._returned = None, 0, {}, set()

    def _send(self, link: Link, channel: Channel, sending: _Sending) -> None:
        if sending.name not in self._declared:
            link.declare(channel, sending.name, sending.deadline)
            self._declared[sending.name] = monotonic()
        link.check(channel)
        properties = pika.BasicProperties(
            content_type="application/json", delivery_mode=2, message_id=sending.id
        )
        # Without `mandatory`, a message for a queue that was deleted is confirmed and dropped.
        channel.basic_publish("", sending.name, sending.body, properties, mandatory=True)

    def _on_return(self, _channel: Channel, method: Any, properties: Any, _body: bytes) -> None:
        self._declared.pop(method.routing_key, None)
        self._returned.add(properties.message_id)  # its confirmation is still to come

    def _on_confirm(self, frame: Any) -> None:
        reply = frame.method
        last = reply.delivery_tag
        for tag in list(takewhile(last.__ge__, self._sent)) if reply.multiple else [last]:
            if (sending := self._sent.pop(tag, None)) is None:
                continue  # given up on, while the connection closes
            if sending.id in self._returned:
                self._returned.remove(sending.id)
                self._retry(sending, self._broker.unavailable(f"it has no queue {sending.name}"))
            elif isinstance(reply, pika.spec.Basic.Ack):
                sending.future.set_result(None)
            elif monotonic() < self._adult_at(sending):
                self._paused_until = monotonic() + _YOUNG_PAUSE
                self._waiting.append(sending)
            else:
                why = f"the queue {sending.name} refused the message, and may be full"
                sending.future.set_exception(self._broker.unavailable(why))

    def _adult_at(self, sending: _Sending) -> float:
        declared = self._declared.get(sending.name, -_YOUNG_FOR)
        return min(declared + _YOUNG_FOR, sending.deadline - 2 * _YOUNG_PAUSE)

"""One thread and one connection that publish for the whole process, and match confirmations."""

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


@dataclass(slots=True)
class _Sending:
    name: str
    id: str
    body: bytes
    deadline: float
    future: Future[None]
    tries: int = 0


class Publisher:
    """Its thread runs from the first publish until `close`."""

    def __init__(self, broker: Broker, connect: Callable[[float], Link]) -> None:
        self._broker, self._connect = broker, connect
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closing = False
        self._waiting: deque[_Sending] = deque()
        self._link: Link | None = None
        # These belong to the thread, and to its current channel.
        self._sent: dict[int, _Sending] = {}
        self._declared: set[str] = set()
        self._returned: set[str] = set()

    def publish(self, name: str, message_id: str, body: bytes) -> Future[None]:
        sending = _Sending(name, message_id, body, monotonic() + self._broker.timeout, promise())
        with self._changed:
            self._waiting.append(sending)
            if self._thread is None:
                self._thread = threading.Thread(target=self._live, name="tarry publisher")
                self._thread.daemon = True
                self._thread.start()
            self._wake()
        return sending.future

    def _wake(self) -> None:
        if self._link:
            self._link.wake()
        else:
            self._changed.notify()

    def close(self) -> None:
        """Wait for what has been published to be confirmed, or to time out."""
        with self._changed:
            thread = self._thread
            self._closing = thread is not None
            self._wake()
        if thread:
            thread.join(2 * self._broker.timeout)

    def _live(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if not self._waiting:
                    self._thread, self._closing = None, False
                    return
            self._serve()

    def _serve(self) -> None:
        """Publish on one connection, until it fails or is no longer needed."""
        try:
            link = self._connect(self._waiting[0].deadline)
        except Exception as error:
            while self._waiting:
                self._waiting.popleft().future.set_exception(error)
            return
        self._link, patience = link, 0.0
        try:
            self._pump(link)
            patience = self._broker.timeout
        except Exception as error:
            with self._changed:
                unconfirmed = [*self._sent.values(), *self._waiting]
                self._waiting.clear()
                for sending in unconfirmed:
                    self._retry(sending, error)
        finally:
            with self._changed:
                self._link = None
            self._sent, self._declared, self._returned = {}, set(), set()
            link.close(patience)

    def _retry(self, sending: _Sending, error: Exception) -> None:
        sending.tries += 1
        hopeful = isinstance(error, BrokerUnavailable) and monotonic() < sending.deadline
        if hopeful and sending.tries < _TRIES:
            self._waiting.append(sending)
        else:
            sending.future.set_exception(error)

    def _pump(self, link: Link) -> None:
        deadline = self._waiting[0].deadline
        channel = link.channel(deadline)
        channel.add_on_return_callback(self._on_return)
        link.ask(channel, partial(channel.confirm_delivery, self._on_confirm), deadline)
        tag = 0
        while self._waiting or self._sent or not self._closing:
            while self._waiting:
                tag += 1
                self._sent[tag] = sending = self._waiting.popleft()
                self._send(link, channel, sending)
            oldest = next(iter(self._sent.values()), None)
            left = oldest.deadline - monotonic() if oldest else 60
            if left <= 0:
                raise self._broker.unconfirmed(link.blocked)
            link.turn(left)
            link.check(channel)

    def _send(self, link: Link, channel: Channel, sending: _Sending) -> None:
        if sending.name not in self._declared:
            link.declare(channel, sending.name, sending.deadline)
            self._declared.add(sending.name)
        link.check(channel)
        properties = pika.BasicProperties(
            content_type="application/json", delivery_mode=2, message_id=sending.id
        )
        # Without `mandatory`, a message for a queue that was deleted is confirmed and dropped.
        channel.basic_publish("", sending.name, sending.body, properties, mandatory=True)

    def _on_return(self, _channel: Channel, method: Any, properties: Any, _body: bytes) -> None:
        self._declared.discard(method.routing_key)
        self._returned.add(properties.message_id)  # its confirmation is still to come

    def _on_confirm(self, frame: Any) -> None:
        reply = frame.method
        last = reply.delivery_tag
        for tag in list(takewhile(last.__ge__, self._sent)) if reply.multiple else [last]:
            sending = self._sent.pop(tag)
            if sending.id in self._returned:
                self._returned.remove(sending.id)
                self._retry(sending, self._broker.unavailable(f"it has no queue {sending.name}"))
            elif isinstance(reply, pika.spec.Basic.Ack):
                sending.future.set_result(None)
            else:
                why = f"the queue {sending.name} refused the message, and may be full"
                sending.future.set_exception(self._broker.unavailable(why))

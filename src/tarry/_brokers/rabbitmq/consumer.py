"""Receiving from RabbitMQ, on one channel for each queue."""

from collections.abc import Collection
from functools import partial
from time import monotonic
from typing import Any

from pika.channel import Channel

from tarry._brokers.contract import BATCH, BATCH_BYTES, Broker, Consumer, Message
from tarry._brokers.rabbitmq.link import Link

_LINGER = 1.0  # before a queue that isn't wanted gets its messages back
# 3.10 doesn't always cancel the consumers of a deleted queue, so a silent subscription is renewed.
_SILENT_FOR = 15.0


class _Subscription:
    def __init__(self, link: Link, name: str, deadline: float) -> None:
        self.bodies: list[bytes] = []
        self.size = 0
        self.wanted_at, self._taken_at = 0.0, monotonic()
        self.cancelled = False  # by the broker, when the queue is deleted
        self._last = self._unacknowledged = 0
        self.channel = channel = link.channel(deadline)
        link.declare(channel, name, deadline)
        link.ask(channel, partial(channel.basic_qos, prefetch_count=BATCH), deadline)
        channel.add_on_cancel_callback(self._on_cancel)
        link.ask(channel, partial(channel.basic_consume, name, self._on_message), deadline)

    def _on_cancel(self, _frame: object) -> None:
        self.cancelled = True

    def _on_message(self, _channel: Channel, method: Any, _properties: object, body: bytes) -> None:
        self.bodies.append(body)
        self.size += len(body)
        self._last = method.delivery_tag

    def take(self) -> list[bytes]:
        bodies, self.bodies, self.size = self.bodies, [], 0
        if bodies:
            self._unacknowledged, self._taken_at = self._last, monotonic()
        return bodies

    def is_silent(self, now: float) -> bool:
        return now - self._taken_at > _SILENT_FOR and not (self.bodies or self._unacknowledged)

    def acknowledge(self) -> None:
        if self._unacknowledged:
            self.channel.basic_ack(self._unacknowledged, multiple=True)
            self._unacknowledged = 0


class RabbitConsumer(Consumer):
    """The socket is read only inside its methods, so a slow worker's memory doesn't fill."""

    def __init__(self, broker: Broker, link: Link) -> None:
        self._broker, self._link = broker, link
        self._subscriptions: dict[str, _Subscription] = {}

    def receive(self, queues: Collection[str], wait: float) -> list[Message]:
        self._subscribe(queues)
        wanted = [self._subscriptions[queue] for queue in queues]
        if not any(subscription.bodies for subscription in wanted):
            self._link.turn(wait)
        before = -1
        while before < (size := sum(s.size for s in wanted)) < BATCH_BYTES:
            before = size
            self._link.turn(0)
        return [(queue, body) for queue in queues for body in self._subscriptions[queue].take()]

    def _subscribe(self, queues: Collection[str]) -> None:
        now, link = monotonic(), self._link
        link.check()
        for queue, held in list(self._subscriptions.items()):
            link.check(held.channel)
            burden = now - held.wanted_at > _LINGER or held.size > BATCH_BYTES
            if held.cancelled or held.is_silent(now) or (burden and queue not in queues):
                # Not a cancel: deliveries can follow one, which a later acknowledgement would lose.
                link.drop(self._subscriptions.pop(queue).channel)
        for queue in queues:
            if queue not in self._subscriptions:
                deadline = monotonic() + self._broker.timeout
                name = self._broker.prefix + queue
                self._subscriptions[queue] = _Subscription(link, name, deadline)
            self._subscriptions[queue].wanted_at = now

    def acknowledge(self) -> None:
        for subscription in self._subscriptions.values():
            self._link.check(subscription.channel)
            subscription.acknowledge()
        self._link.turn(0)

    def is_drained(self, queues: Collection[str]) -> bool:
        deadline = monotonic() + self._broker.timeout
        for queue in queues:
            if (held := self._subscriptions.get(queue)) is None:
                return False  # what was handed back may not be counted yet
            name, channel = self._broker.prefix + queue, held.channel
            # A count leaves out what has been sent here, but that arrives before the next reply.
            for _ in range(2):
                request = partial(channel.queue_declare, name, passive=True)
                if self._link.ask(channel, request, deadline).message_count or held.bodies:
                    return False
        return True

    def close(self) -> None:
        self._link.close(min(self._broker.timeout, 2))

"""Receiving from RabbitMQ, on one channel for each queue."""

import contextlib
import logging
import uuid
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from pika.channel import Channel

from tarry._brokers.contract import BATCH, BATCH_BYTES, Broker, BrokerConsumer, BrokerMessage
from tarry._brokers.rabbitmq.connection import AmqpConnection
from tarry._errors import TarryError

log = logging.getLogger("tarry")

_UNSUBSCRIBE_AFTER = 1.0  # seconds for which a queue has not been asked for
# RabbitMQ 3.10 doesn't always cancel the consumers of a deleted queue. So a subscription that has
# received nothing for this many seconds is made again.
_RESUBSCRIBE_AFTER = 15.0

# A quorum queue deletes a message that was returned too often: by default 20 times on RabbitMQ 4.
# So a message that has been returned this often is replaced by a copy, whose count starts at 0.
# The copy goes to the back of the queue, and busy workers return messages a few times in normal
# use. That is why the first number is higher.
_MAX_RETURNS = 5
_MAX_RETURNS_IN_OUTAGE = 1


class _Delivery(NamedTuple):
    tag: int
    returns: int  # how often consumers have returned this message
    body: bytes


class _QueueConsumer:
    def __init__(
        self, broker: Broker, connection: AmqpConnection, queue: str, deadline: float
    ) -> None:
        self._broker, self._connection, self._queue = broker, connection, queue
        self.prefetched: list[_Delivery] = []
        self.prefetched_bytes = 0
        self.unacknowledged: list[_Delivery] = []
        self.wanted_at, self._taken_at = 0.0, monotonic()
        self.cancelled = False  # by the broker, when the queue is deleted
        self._name = name = broker.prefix + queue
        self._channel = channel = connection.channel(deadline)
        connection.declare(channel, name, deadline)
        connection.call(channel, partial(channel.basic_qos, prefetch_count=BATCH), deadline)
        channel.add_on_cancel_callback(self._on_cancel)
        connection.call(channel, partial(channel.basic_consume, name, self._on_message), deadline)

    def _on_cancel(self, _frame: object) -> None:
        self.cancelled = True

    def _on_message(self, _channel: Channel, method: Any, properties: Any, body: bytes) -> None:
        # A publisher can set the header to anything, so only a redelivery's number counts.
        count = method.redelivered and (properties.headers or {}).get("x-delivery-count")
        returns = count if isinstance(count, int) else 0
        self.prefetched.append(_Delivery(method.delivery_tag, returns, body))
        self.prefetched_bytes += len(body)

    def check(self) -> None:
        self._connection.check(self._channel)

    def take(self) -> list[_Delivery]:
        taken, self.prefetched, self.prefetched_bytes = self.prefetched, [], 0
        if taken:
            self.unacknowledged += taken
            self._taken_at = monotonic()
        return taken

    def acknowledge(self) -> None:
        self.check()
        if self.unacknowledged:
            self._channel.basic_ack(self.unacknowledged[-1].tag, multiple=True)
            self.unacknowledged = []

    def is_idle(self, now: float) -> bool:
        holds_messages = self.prefetched or self.unacknowledged
        return now - self._taken_at > _RESUBSCRIBE_AFTER and not holds_messages

    def count_ready(self, deadline: float) -> int:
        """Count the messages at the broker. Those already sent here arrive before a later reply."""
        request = partial(self._channel.queue_declare, self._name, passive=True)
        return int(self._connection.call(self._channel, request, deadline).message_count)

    def close(self, max_returns: int) -> None:
        """Return all held messages to the queue."""
        held = [*self.unacknowledged, *self.prefetched]
        if not self.cancelled and any(delivery.returns >= max_returns for delivery in held):
            try:
                self._replace_with_copies(max_returns)
            except TarryError as error:
                log.warning(
                    "Could not reset the delivery count of messages in %s: %s. "
                    "If that queue has a delivery limit, RabbitMQ may delete them.",
                    self._name, error,
                )  # fmt: skip
        # Not basic.cancel: a delivery can follow it, and a later acknowledgement would lose that.
        self._connection.close_channel(self._channel)

    def _replace_with_copies(self, max_returns: int) -> None:
        deadline = monotonic() + self._broker.timeout
        for _ in range(2):
            self.count_ready(deadline)  # to receive the messages that are on their way
        copies: dict[int, Future[None]] = {
            tag: self._broker.publish(self._queue, str(uuid.uuid4()), body, may_block=False)
            for tag, returns, body in (*self.unacknowledged, *self.prefetched)
            if returns >= max_returns
        }
        for tag, copy in copies.items():
            while not copy.done():
                if monotonic() > deadline:
                    raise self._broker.unconfirmed(self._queue)
                self._connection.poll(0.005)
            copy.result()
            self.check()
            self._channel.basic_ack(tag)


class RabbitConsumer(BrokerConsumer):
    """It reads the socket only inside its methods, so a slow worker's memory doesn't fill."""

    def __init__(self, broker: Broker, connection: AmqpConnection) -> None:
        self._broker, self._connection = broker, connection
        self._subscriptions: dict[str, _QueueConsumer] = {}

    def receive(self, queues: Collection[str], wait: float) -> list[BrokerMessage]:
        self._subscribe(queues)
        wanted = {queue: self._subscriptions[queue] for queue in queues}
        if not any(subscription.prefetched for subscription in wanted.values()):
            self._connection.poll(wait)
        before = -1
        while before < (size := sum(s.prefetched_bytes for s in wanted.values())) < BATCH_BYTES:
            before = size
            self._connection.poll(0)
        return [(queue, delivery.body) for queue in wanted for delivery in wanted[queue].take()]

    def _subscribe(self, queues: Collection[str]) -> None:
        now = monotonic()
        self._connection.check()
        for queue, subscription in list(self._subscriptions.items()):
            subscription.check()
            unwanted = queue not in queues and (
                now - subscription.wanted_at > _UNSUBSCRIBE_AFTER
                or subscription.prefetched_bytes > BATCH_BYTES
            )
            if unwanted or subscription.cancelled or subscription.is_idle(now):
                self._subscriptions.pop(queue).close(_MAX_RETURNS)
        for queue in queues:
            if queue not in self._subscriptions:
                deadline = monotonic() + self._broker.timeout
                subscription = _QueueConsumer(self._broker, self._connection, queue, deadline)
                self._subscriptions[queue] = subscription
            self._subscriptions[queue].wanted_at = now

    def acknowledge(self) -> None:
        for subscription in self._subscriptions.values():
            subscription.acknowledge()
        self._connection.poll(0)

    def is_drained(self, queues: Collection[str]) -> bool:
        deadline = monotonic() + self._broker.timeout
        for queue in queues:
            if (subscription := self._subscriptions.get(queue)) is None:
                return False  # the broker's count may not include the returned messages yet
            # A count leaves out messages on their way here. They arrive before the second reply.
            for _ in range(2):
                if subscription.count_ready(deadline) or subscription.prefetched:
                    return False
        return True

    def close(self) -> None:
        subscriptions = self._subscriptions.values()
        store_refused = any(subscription.unacknowledged for subscription in subscriptions)
        for subscription in subscriptions:
            with contextlib.suppress(TarryError):
                subscription.check()
                subscription.close(_MAX_RETURNS_IN_OUTAGE if store_refused else _MAX_RETURNS)
        self._connection.close(min(self._broker.timeout, 2))

"""RabbitMQ behind the broker contract."""

from collections.abc import Collection
from concurrent.futures import Future
from time import monotonic
from urllib.parse import quote

import pika

from tarry._brokers.contract import Broker, BrokerConsumer
from tarry._brokers.rabbitmq.connection import AmqpConnection
from tarry._brokers.rabbitmq.consumer import RabbitConsumer
from tarry._brokers.rabbitmq.parameters import connection_parameters
from tarry._brokers.rabbitmq.publisher import Publisher
from tarry._errors import BrokerUnavailable
from tarry._forking import reset_after_fork


class RabbitMQ(Broker):
    def __init__(self, url: str, namespace: str, timeout: float) -> None:
        super().__init__(namespace, timeout)
        self._url = url
        self.description = ";".join(map(_describe, connection_parameters(url, timeout)))
        self._preferred = 0  # the node that answered last
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._publisher = Publisher(self, self._connect)

    def _connect(self, deadline: float) -> AmqpConnection:
        """Try each node in turn. Each gets an equal share of the time that is left."""
        # Made each time, so that a renewed certificate is read, and gevent's `ssl` is used.
        nodes = connection_parameters(self._url, self.timeout)
        index, untried = self._preferred, len(nodes)
        while True:
            now = monotonic()
            try:
                connection = AmqpConnection(self, nodes[index], now + (deadline - now) / untried)
            except BrokerUnavailable:
                index, untried = (index + 1) % len(nodes), untried - 1
                if not untried:
                    raise
            else:
                self._preferred = index
                return connection

    def publish(self, queue: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        return self._publisher.publish(self.prefix + queue, message_id, body, may_block)

    def consumer(self, queues: Collection[str]) -> BrokerConsumer:
        return RabbitConsumer(self, self._connect(monotonic() + self.timeout))

    def backlog(self, queues: Collection[str]) -> dict[str, int]:
        # A full broker blocks the publisher's connection, just when the count is needed most.
        deadline = monotonic() + self.timeout
        connection = self._connect(deadline)
        try:
            return {queue: connection.count(self.prefix + queue, deadline) or 0 for queue in queues}
        finally:
            connection.close(deadline - monotonic())

    def close(self) -> None:
        self._publisher.close()


def _describe(node: pika.URLParameters) -> str:
    scheme = "amqps" if node.ssl_options else "amqp"
    vhost = "" if node.virtual_host == "/" else f"/{quote(node.virtual_host, safe='')}"
    return f"{scheme}://{node.host}:{node.port}{vhost}"

"""RabbitMQ behind the broker contract."""

from collections.abc import Collection
from concurrent.futures import Future
from time import monotonic
from urllib.parse import quote

from tarry._brokers.contract import Broker, Consumer
from tarry._brokers.rabbitmq.address import parameters_of
from tarry._brokers.rabbitmq.consumer import RabbitConsumer
from tarry._brokers.rabbitmq.link import Link
from tarry._brokers.rabbitmq.publisher import Publisher
from tarry._forking import reset_after_fork


class RabbitMQ(Broker):
    def __init__(self, url: str, namespace: str, timeout: float) -> None:
        super().__init__(namespace, timeout)
        self._parameters = given = parameters_of(url, timeout)
        scheme = "amqps" if given.ssl_options else "amqp"
        vhost = "" if given.virtual_host == "/" else f"/{quote(given.virtual_host, safe='')}"
        self.description = f"{scheme}://{given.host}:{given.port}{vhost}"
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._publisher = Publisher(self, self._connect)

    def _connect(self, deadline: float) -> Link:
        return Link(self, self._parameters, deadline)

    def publish(self, queue: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        return self._publisher.publish(self.prefix + queue, message_id, body, may_block)

    def consumer(self, queues: Collection[str]) -> Consumer:
        return RabbitConsumer(self, self._connect(monotonic() + self.timeout))

    def backlog(self, queues: Collection[str]) -> dict[str, int]:
        # Not on the publisher's connection, which a full broker blocks just when this matters.
        deadline = monotonic() + self.timeout
        link = self._connect(deadline)
        try:
            return {queue: link.count(self.prefix + queue, deadline) or 0 for queue in queues}
        finally:
            link.close(deadline - monotonic())

    def close(self) -> None:
        self._publisher.close()

"""Kafka behind the broker contract."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from functools import partial
from time import monotonic

import confluent_kafka as kafka
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from tarry._brokers.contract import BATCH, Broker, Consumer, Message, promise
from tarry._brokers.kafka.clients import Clients, abandon
from tarry._errors import ConfigError, TarryError, TooLarge
from tarry._forking import reset_after_fork

log = logging.getLogger("tarry")

_REFUSALS = {
    KafkaError._AUTHENTICATION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
}


class Kafka(Broker):
    def __init__(self, url: str, namespace: str, timeout: float) -> None:
        super().__init__(namespace, timeout)
        self.clients = Clients(url, self.prefix.rstrip("."), timeout)
        self.description = f"kafka://{self.clients.hosts}"
        self._producer: kafka.Producer | None = None
        self._observer: kafka.Consumer | None = None  # reads the group's offsets, without joining
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        for client in (self._producer, self._observer):
            if client is not None:
                abandon(client)
        self._producer = self._observer = None
        self._producing, self._observing = threading.Lock(), threading.Lock()

    def error(self, cause: KafkaError) -> TarryError:
        if cause.code() in _REFUSALS:
            return ConfigError(f"the broker {self.description} refused: {cause.str()}")
        if cause.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            return TooLarge(f"the call is larger than the broker {self.description} allows")
        trouble = self.clients.trouble
        return self.unavailable(f"{cause.str()} ({trouble})" if trouble else cause.str())

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.error(error.args[0]) from None

    def publish(self, queue: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        future = promise()
        report = partial(self._on_report, future)
        with self._producing, self.translated():
            if self._producer is None:
                self._producer = self.clients.producer()
                poll = partial(self._poll, self._producer)
                threading.Thread(target=poll, name="tarry publisher", daemon=True).start()
            try:
                self._producer.produce(self.prefix + queue, body, message_id, on_delivery=report)
            except BufferError:
                raise self.unavailable("too many messages await confirmation") from None
        return future

    def _on_report(self, future: Future[None], error: KafkaError | None, _message: object) -> None:
        if error:
            future.set_exception(self.error(error))
        else:
            self.clients.trouble = ""
            future.set_result(None)

    def _poll(self, producer: kafka.Producer) -> None:
        """Hear delivery reports, until the producer has been replaced and has none to come."""
        while self._producer is producer or len(producer):
            try:
                producer.poll(0.1)
            except KafkaException:  # only a fatal error is raised, after which it takes no message
                with self._producing:
                    if self._producer is producer:
                        self._producer = None
                producer.purge(blocking=False)

    def consumer(self, queues: Collection[str]) -> Consumer:
        return KafkaConsumer(self, queues)

    def backlog(self, queues: Collection[str]) -> dict[str, int]:
        deadline = monotonic() + self.timeout
        with self._observing, self.translated():
            if self._observer is None:
                self._observer = self.clients.consumer(member=False)
            try:
                return {q: _lag(self._observer, self.prefix + q, deadline) for q in queues}
            finally:
                self._observer.poll(0)  # its errors and log lines pile up otherwise

    def close(self) -> None:
        with self._producing:
            producer, self._producer = self._producer, None
        if producer is not None:
            producer.flush(self.timeout)
        with self._observing:
            observer, self._observer = self._observer, None
        if observer is not None:
            observer.close()


def _lag(observer: kafka.Consumer, topic: str, deadline: float) -> int:
    def left() -> float:
        return max(deadline - monotonic(), 0.001)

    found = observer.list_topics(topic, left()).topics[topic]
    if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
        raise KafkaException(found.error)
    partitions = [TopicPartition(topic, number) for number in found.partitions]
    lag = 0
    for committed in observer.committed(partitions, left()) if partitions else ():
        first, end = observer.get_watermark_offsets(committed, left())
        lag += max(end - max(committed.offset, first), 0)
    return lag


class KafkaConsumer(Consumer):
    def __init__(self, broker: Kafka, queues: Collection[str]) -> None:
        self._broker = broker
        self._queues = {broker.prefix + queue: queue for queue in queues}
        self._wanted: set[str] | None = None  # None while partitions have yet to be told
        self._said = ""
        self._client = broker.clients.consumer(member=True)
        with broker.translated():
            self._client.subscribe(list(self._queues), on_assign=self._on_assign)

    def _on_assign(self, _client: object, _partitions: object) -> None:
        self._wanted = None

    def receive(self, queues: Collection[str], wait: float) -> list[Message]:
        client, messages = self._client, []
        with self._broker.translated():
            self._pause_all_but(set(queues))
            first = client.poll(wait)
            for event in [first, *client.consume(BATCH - 1, 0)] if first is not None else ():
                if (error := event.error()) is None:
                    messages.append((self._queues[event.topic() or ""], event.value() or b""))
                elif error.fatal():
                    raise KafkaException(error)
                else:
                    self._warn(error.str())
        if messages:
            self._broker.clients.trouble = self._said = ""
        else:
            self._warn(self._broker.clients.trouble)
        return messages

    def _warn(self, trouble: str) -> None:
        """librdkafka keeps trying by itself, so there is nothing to do but to say so."""
        if trouble and not self._said:
            log.warning("The broker %s has trouble: %s", self._broker.description, trouble)
            self._said = trouble

    def _pause_all_but(self, queues: set[str]) -> None:
        if queues != self._wanted:
            self._wanted, assigned = queues, self._client.assignment()
            self._client.pause([p for p in assigned if self._queues[p.topic] not in queues])
            self._client.resume([p for p in assigned if self._queues[p.topic] in queues])

    def acknowledge(self) -> None:
        # By position, which also passes the markers that transactional producers leave.
        with self._broker.translated():
            reached = self._client.position(self._client.assignment())
            if offsets := [partition for partition in reached if partition.offset >= 0]:
                self._client.store_offsets(offsets=offsets)

    def is_drained(self, queues: Collection[str]) -> bool:
        return not any(self._broker.backlog(queues).values())

    def close(self) -> None:
        with contextlib.suppress(KafkaException):
            self._client.close()

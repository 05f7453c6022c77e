"""Kafka behind the broker contract."""

import ctypes
import threading
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from time import monotonic

import confluent_kafka as kafka
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from tarry._brokers.contract import Broker, BrokerConsumer, uncancellable_future
from tarry._brokers.kafka.consumer import KafkaConsumer
from tarry._brokers.kafka.errors import KafkaErrors
from tarry._brokers.kafka.settings import KafkaSettings
from tarry._errors import TarryError
from tarry._forking import reset_after_fork, run_blocking, start_thread


class Kafka(Broker):
    def __init__(self, url: str, namespace: str, timeout: float) -> None:
        super().__init__(namespace, timeout)
        self.settings = KafkaSettings(url, self.prefix.rstrip("."), timeout)
        self.description = f"kafka://{self.settings.hosts}"
        self._producer: kafka.Producer | None = None
        self._lag_reader: kafka.Consumer | None = None  # reads the group's offsets, never joins it
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        for client in (self._producer, self._lag_reader):
            if client is not None:
                # Never free an inherited client: that would wait for the parent's threads.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))
        self._producer = self._lag_reader = None
        self._producer_lock, self._lag_lock = threading.Lock(), threading.Lock()
        self._producer_errors, self._lag_errors = KafkaErrors(self), KafkaErrors(self)

    def publish(self, queue: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        future, topic = uncancellable_future(), self.prefix + queue
        with self._producer_lock:
            if self._producer is None:
                self._producer_errors = errors = KafkaErrors(self)
                self._producer = self.settings.producer(errors.record)
                start_thread("tarry publisher", partial(self._poll, self._producer, errors))
            report = partial(_on_report, future, self._producer_errors, topic)
            try:
                with self._producer_errors.translated(topic):
                    self._producer.produce(topic, body, message_id, on_delivery=report)
            except BufferError:
                raise self.unavailable("too many messages are waiting for confirmation") from None
        return future

    def unconfirmed(self, queue: str, reason: str = "") -> TarryError:
        errors = self._producer_errors
        return errors.refusal() or super().unconfirmed(queue, reason or errors.latest)

    def _poll(self, producer: kafka.Producer, errors: KafkaErrors) -> None:
        """Handle delivery reports, until the producer has been replaced and has no more to come."""
        while self._producer is producer or len(producer):
            try:
                run_blocking(producer.poll, 0.1)
                usable = not errors.refusal()
            except KafkaException as error:  # only a fatal error is raised
                errors.record(error.args[0])
                usable = False
            if not usable:
                self._discard(producer)

    def _discard(self, producer: kafka.Producer) -> None:
        """Fail the producer's messages now. The next publish makes a new producer."""
        with self._producer_lock:
            producer.purge(blocking=False)
            if self._producer is producer:
                self._producer = None

    def consumer(self, queues: Collection[str]) -> BrokerConsumer:
        return KafkaConsumer(self, self.settings, queues)

    def backlog(self, queues: Collection[str]) -> dict[str, int]:
        deadline = monotonic() + self.timeout
        with self._lag_lock, self._lag_errors.translated():
            if self._lag_reader is None:
                self._lag_reader = self.settings.consumer(self._lag_errors.record, member=False)
            reader = self._lag_reader
            try:
                lags = {q: run_blocking(_lag, reader, self.prefix + q, deadline) for q in queues}
            finally:
                reader.poll(0)  # this calls the error callback, and empties the client's log queue
            self._lag_errors.clear()
            return lags

    def close(self) -> None:
        with self._producer_lock:
            producer, self._producer = self._producer, None
        if producer is not None:
            run_blocking(producer.flush, self.timeout)
        with self._lag_lock:
            reader, self._lag_reader = self._lag_reader, None
        if reader is not None:
            run_blocking(reader.close)


def _on_report(
    future: Future[None], errors: KafkaErrors, topic: str, error: KafkaError | None, _: object
) -> None:
    if error:
        future.set_exception(errors.translate(error, topic))
    else:
        errors.clear()
        future.set_result(None)


def _lag(reader: kafka.Consumer, topic: str, deadline: float) -> int:
    """Count the messages of a topic that the group has not committed."""

    def time_left() -> float:
        return max(deadline - monotonic(), 0.001)

    found = reader.list_topics(topic, time_left()).topics[topic]
    if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
        raise KafkaException(found.error)
    partitions = [TopicPartition(topic, number) for number in found.partitions]
    lag = 0
    for committed in reader.committed(partitions, time_left()) if partitions else ():
        first, end = reader.get_watermark_offsets(committed, time_left())
        lag += max(end - max(committed.offset, first), 0)
    return lag

"""Receiving from Kafka, as a member of the workers' consumer group."""

import contextlib
import logging
from collections.abc import Collection

from confluent_kafka import KafkaError, KafkaException

from tarry._brokers.contract import BATCH, Broker, BrokerConsumer, BrokerMessage
from tarry._brokers.kafka.errors import KafkaErrors
from tarry._brokers.kafka.settings import KafkaSettings
from tarry._forking import run_blocking

log = logging.getLogger("tarry")


class KafkaConsumer(BrokerConsumer):
    def __init__(self, broker: Broker, settings: KafkaSettings, queues: Collection[str]) -> None:
        self._broker, self._errors = broker, KafkaErrors(broker)
        self._queues = {broker.prefix + queue: queue for queue in queues}
        self._wanted: set[str] | None = None  # None until new partitions are paused or resumed
        self._logged: set[str] = set()  # the topics with a logged problem; "" is the connection
        self._client = settings.consumer(self._errors.record, member=True)
        with self._errors.translated():
            self._client.subscribe(list(self._queues), on_assign=self._on_assign)

    def _on_assign(self, _client: object, _partitions: object) -> None:
        self._wanted = None

    def receive(self, queues: Collection[str], wait: float) -> list[BrokerMessage]:
        client, messages = self._client, []
        with self._errors.translated():
            self._pause_all_but(set(queues))
            first = run_blocking(client.poll, wait)
            for event in [first, *client.consume(BATCH - 1, 0)] if first is not None else ():
                topic = event.topic() or ""
                if (error := event.error()) is None:
                    messages.append((self._queues[topic], event.value() or b""))
                elif error.fatal() or error.code() == KafkaError._FATAL:
                    raise KafkaException(error)
                elif error.code() != KafkaError._PARTITION_EOF:
                    self._log_once(topic, self._errors.describe(error, topic))
        if messages:
            self._errors.clear()
            self._logged -= {"", *(self._broker.prefix + queue for queue, _ in messages)}
        elif refusal := self._errors.refusal():
            raise refusal
        elif self._errors.latest:
            self._log_once("", self._errors.latest)
        return messages

    def _log_once(self, topic: str, problem: str) -> None:
        """librdkafka retries by itself, so a problem only needs to be reported."""
        if topic not in self._logged:
            self._logged.add(topic)
            log.warning("Cannot receive from the broker %s: %s", self._broker.description, problem)

    def _pause_all_but(self, queues: set[str]) -> None:
        if queues != self._wanted:
            self._wanted, assigned = queues, self._client.assignment()
            self._client.pause([p for p in assigned if self._queues[p.topic] not in queues])
            self._client.resume([p for p in assigned if self._queues[p.topic] in queues])

    def acknowledge(self) -> None:
        # The position is also past the markers that transactional producers write.
        with self._errors.translated():
            positions = self._client.position(self._client.assignment())
            if offsets := [partition for partition in positions if partition.offset >= 0]:
                self._client.store_offsets(offsets=offsets)

    def is_drained(self, queues: Collection[str]) -> bool:
        return not any(self._broker.backlog(queues).values())

    def close(self) -> None:
        with contextlib.suppress(KafkaException):
            run_blocking(self._client.close)

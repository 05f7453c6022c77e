"""From a URL to librdkafka's clients."""

import ctypes
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from tarry._brokers.contract import BATCH_BYTES
from tarry._errors import ConfigError

C = TypeVar("C")

# Shown only on request: tarry reports each failure itself, once.
_log = logging.getLogger("tarry.librdkafka")
if not _log.level:
    _log.setLevel(logging.CRITICAL)

# What the promises rest on. Offsets are stored by hand, and committed in the background, on a
# rebalance and at the end.
_PRODUCING = {"acks": "all", "delivery.report.only.error": False}
_CONSUMING = {"enable.auto.commit": True, "enable.auto.offset.store": False}
_FIXED = {*_PRODUCING, *_CONSUMING, "request.required.acks", "transactional.id"}


class Clients:
    def __init__(self, url: str, group: str, timeout: float) -> None:
        place, _, query = url.partition("://")[2].partition("?")
        login, _, hosts = place.rpartition("@")
        self.hosts = hosts.replace(" ", "").rstrip("/")
        if not re.fullmatch(r"(([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(,|$))+", self.hosts):
            raise ConfigError("a Kafka URL must be kafka://host:port[,host:port][?setting=value]")
        self.trouble = ""  # the latest that a client reported
        self._group, self._timeout = group, timeout
        self._given: dict[str, str] = {}
        if login:
            user, _, password = map(unquote, login.partition(":"))
            self._given = {
                "security.protocol": "SASL_SSL",
                "sasl.mechanism": "PLAIN",
                "sasl.username": user,
                "sasl.password": password,
            }
        for name, value in parse_qsl(query):
            self._given[name.strip().lower().replace("_", ".")] = value
        if fixed := _FIXED & self._given.keys():
            raise ConfigError(f"tarry sets {min(fixed)} itself, since jobs could be lost otherwise")

    def _make(self, kind: Callable[[dict[str, Any]], C], defaults: dict[str, Any]) -> C:
        common = {
            "bootstrap.servers": self.hosts,
            "client.id": "tarry",
            "socket.keepalive.enable": True,
            "socket.nagle.disable": True,
            "reconnect.backoff.max.ms": 1000,
            "logger": _log,
            "error_cb": self._on_error,
        }
        try:
            return kind(common | defaults | self._given)
        except KafkaException as error:
            raise ConfigError(f"the broker's URL is not usable: {error.args[0].str()}") from None

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN or not self.trouble:  # it names no cause
            self.trouble = error.str()

    def producer(self) -> Producer:
        defaults = {
            "enable.idempotence": True,
            "linger.ms": 0,
            "message.timeout.ms": max(round(self._timeout * 1000), 1),
        }
        return self._make(Producer, defaults | _PRODUCING)

    def consumer(self, *, member: bool) -> Consumer:
        defaults: dict[str, Any] = {
            "group.id": self._group,
            "auto.offset.reset": "earliest",
            "auto.commit.interval.ms": 200,
            "allow.auto.create.topics": member,
            "topic.metadata.refresh.interval.ms": 10_000,  # to notice new topics and partitions
            "queued.max.messages.kbytes": BATCH_BYTES >> 10,
            "fetch.max.bytes": BATCH_BYTES,
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 20,
        }
        if self._given.get("group.protocol", "").lower() != "consumer":  # there the broker decides
            defaults |= {
                "partition.assignment.strategy": "cooperative-sticky",
                "session.timeout.ms": 12_000,
            }
        return self._make(Consumer, defaults | _CONSUMING)


def abandon(client: object) -> None:
    """Never free a client inherited through `fork`: that would wait for its parent's threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))

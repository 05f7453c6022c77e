"""From a URL to librdkafka's settings and clients."""

import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from tarry._brokers.contract import BATCH_BYTES
from tarry._brokers.urls import parse_broker_url
from tarry._errors import ConfigError
from tarry._stores.common.url import URL

C = TypeVar("C")
ErrorCallback = Callable[[KafkaError], None]

# librdkafka's log is hidden unless the user sets this level. tarry reports each failure once.
_log = logging.getLogger("tarry.librdkafka")
if not _log.level:
    _log.setLevel(logging.CRITICAL)

# With any other value of these settings, jobs could be lost, never received, or run twice.
# The first value is the one that tarry uses.
_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")
_SAFE_VALUES = {
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "delivery.report.only.error": _FALSE,
    "auto.offset.reset": ("earliest", "smallest", "beginning"),
    "enable.auto.commit": _TRUE,
    "auto.commit.enable": _TRUE,
    "enable.auto.offset.store": _FALSE,
    "offset.store.method": ("broker",),
}
# A value below 1 turns these off. Then no offset is committed, or no new partition is noticed.
_MUST_BE_POSITIVE = ("auto.commit.interval.ms", "topic.metadata.refresh.interval.ms")
# No value of these is safe. With "test.", messages go to a mock cluster inside the process.
_FORBIDDEN = ("transactional.id", "topic.blacklist", "default.topic.conf", "test.", "logger")

_TLS_OPTION = re.compile(r"(enable\.)?ssl\.")
_REPEATED_SCHEME = re.compile(r"(?<=,)\s*kafka(\+ssl)?://", re.IGNORECASE)


class KafkaSettings:
    def __init__(self, text: str, group: str, timeout: float) -> None:
        self._url = url = parse_broker_url(_REPEATED_SCHEME.sub("", text))
        hosts = [
            (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
            for host, port in url.hosts
            if host
        ]
        if not hosts or url.path.strip("/"):
            raise ConfigError("a Kafka URL must be kafka://host:port[,host:port][?setting=value]")
        self.hosts, self._group, self._timeout = ",".join(hosts), group, timeout
        options = {name.lower().replace("_", "."): value for name, value in url.pairs}
        self._given = _security(url, options) | {
            name: value for name, value in options.items() if not _is_ours(url, name, value)
        }

    def producer(self, on_error: ErrorCallback) -> Producer:
        timeout_ms = max(round(self._timeout * 1000), 1)
        defaults = {
            "acks": "all",
            "enable.idempotence": True,
            "linger.ms": 0,
            "message.timeout.ms": timeout_ms,
            # How long to wait for a missing topic. After the timeout, no error would name it.
            "topic.metadata.propagation.max.ms": min(timeout_ms // 2, 30_000),
        }
        return self._make(Producer, defaults, on_error)

    def consumer(self, on_error: ErrorCallback, *, member: bool) -> Consumer:
        defaults: dict[str, Any] = {
            "group.id": self._group,
            "auto.offset.reset": "earliest",
            # We store an offset once its job is stored. librdkafka commits the stored offsets in
            # the background, on a rebalance, and when it closes.
            "enable.auto.offset.store": False,
            "enable.auto.commit": True,
            "auto.commit.interval.ms": 200,
            "allow.auto.create.topics": member,
            "topic.metadata.refresh.interval.ms": 10_000,  # to notice new topics and partitions
            # librdkafka derives fetch.max.bytes from this and from message.max.bytes.
            "queued.max.messages.kbytes": BATCH_BYTES >> 10,
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 20,
        }
        # Under the newer protocol, the broker chooses these two.
        if self._given.get("group.protocol", "").lower() != "consumer":
            defaults["partition.assignment.strategy"] = "cooperative-sticky"
            defaults["session.timeout.ms"] = 12_000
        return self._make(Consumer, defaults, on_error)

    def _make(
        self, kind: Callable[[dict[str, Any]], C], defaults: dict[str, Any], on_error: ErrorCallback
    ) -> C:
        common = {
            "bootstrap.servers": self.hosts,
            "client.id": "tarry",
            "socket.keepalive.enable": True,
            "socket.nagle.disable": True,
            "reconnect.backoff.max.ms": 1000,
            "logger": _log,
            "error_cb": on_error,
        }
        try:
            return kind(common | defaults | self._given)
        except KafkaException as error:
            raise self._url.error(error.args[0].str()) from None


def _is_ours(url: URL, name: str, value: str) -> bool:
    """True for a setting that tarry sets itself. Raises `ConfigError` if the value is unsafe."""
    value = value.strip().lower()
    # librdkafka also accepts a topic's settings with "topic." before them.
    for plain in (name, name.removeprefix("topic.")):
        if plain.startswith(_FORBIDDEN):
            raise url.error(f"remove {name}, because jobs could be lost with it")
        if plain in _MUST_BE_POSITIVE and not re.fullmatch("[1-9][0-9]*", value):
            raise url.error(f"{name} must be a whole number above 0, or jobs could be lost")
        if safe := _SAFE_VALUES.get(plain):
            if value not in safe:
                raise url.error(f"{name} must be {safe[0]}, or jobs could be lost")
            return True
    return False


def _security(url: URL, options: dict[str, str]) -> dict[str, str]:
    """Choose the protocol. librdkafka ignores TLS settings unless the protocol uses TLS."""
    asks_for_tls = [name for name in options if _TLS_OPTION.match(name)]
    asks_for_tls += ["kafka+ssl://"] if url.suffix else []
    protocol = options.get("security.protocol", "")
    if asks_for_tls and protocol.lower().endswith("plaintext"):
        raise url.error(f"{asks_for_tls[0]} needs TLS, but security.protocol is {protocol}")
    if url.user or url.password:
        return {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": url.user,
            "sasl.password": url.password or "",
        }
    if not asks_for_tls:
        return {}
    has_login = any(name.startswith("sasl.") for name in options)
    return {"security.protocol": "SASL_SSL" if has_login else "SSL"}

"""Reading the messages that wait in Celery's Redis or RabbitMQ, and removing them."""

import base64
import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from amqp.exceptions import NotFound
from kombu.transport import virtual
from kombu.utils import json

from tarry._errors import ConfigError
from tarry.contrib.celery import _bindings, _internals

_BATCH, _BATCH_BYTES = 200, 4 << 20
# With quorum queues, Celery keeps delayed tasks here, under a routing key with 28 more words.
_DELAY_QUEUES = [f"celery_delayed_{level}" for level in range(27, -1, -1)]


class OldMessage(NamedTuple):
    raw: dict[str, Any] | None  # as kombu's transports have it; None if it cannot be read
    queue: str | None  # None if it is for none of the queues that move
    digest: str
    handle: Any
    was_read: bool = True  # False if the broker knows that no earlier move has read it


class OldBroker(Protocol):
    def count(self) -> int: ...

    def batches(self) -> Iterator[list[OldMessage]]:
        """Oldest first. A message that is not removed stays at the broker, and is not repeated."""

    def remove(self, messages: list[OldMessage]) -> None: ...

    def other_queues(self) -> dict[str, int]:
        """The queues that are not being moved, and how many messages each has."""


def open_broker(connection: Any, queues: dict[str, Any]) -> OldBroker:
    kind = connection.transport.driver_type
    if kind == "redis":
        return OldRedis(connection.default_channel, queues)
    if kind == "amqp":
        return OldRabbitMQ(connection, queues)
    raise ConfigError(f"messages can be moved from Redis and RabbitMQ, and not from {kind}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _bound_queue(queues: dict[str, Any], exchange: str | None, routing_key: str) -> str | None:
    """With None for `exchange`, any exchange fits."""
    if not exchange and routing_key in queues:
        return routing_key
    for bound in _bindings.of_queues(queues.values()):
        kind = virtual.exchange.STANDARD_EXCHANGE_TYPES.get(bound.kind)
        if kind and exchange in (None, bound.exchange):
            table = [kind(None).prepare_bind(bound.queue, bound.exchange, bound.routing_key, None)]
            if kind(None).lookup(table, bound.exchange, routing_key, None):
                return bound.queue
    return None


class OldRedis:
    """A queue is a few lists. A hash has the messages that workers held when they were killed."""

    def __init__(self, channel: Any, queues: dict[str, Any]) -> None:
        import redis

        self._channel, self._queues, self._prefix = channel, queues, channel.global_keyprefix
        self._client: Any = redis.Redis(connection_pool=channel.pool)
        self._held = self._prefix + channel.unacked_key
        self._held_index = self._prefix + channel.unacked_index_key
        self._removed = 0

    def _lists(self, queue: str) -> list[str]:
        return [self._prefix + key for key in _internals.redis_lists(self._channel, queue)]

    def _size(self, queue: str) -> int:
        return sum(self._client.llen(key) for key in self._lists(queue))

    def count(self) -> int:
        return sum(map(self._size, self._queues)) + int(self._client.hlen(self._held))

    def batches(self) -> Iterator[list[OldMessage]]:
        cursor = None
        while cursor != 0:
            cursor, held = self._client.hscan(self._held, cursor or 0, count=_BATCH)
            if held:
                yield [self._held_message(tag, data) for tag, data in held.items()]
        for queue in self._queues:
            for key in self._lists(queue):
                staying = 0
                while found := self._client.lrange(key, -staying - _BATCH, -staying - 1):
                    self._removed = 0
                    yield [self._message(_parse(data), queue, (key, data)) for data in found[::-1]]
                    staying += len(found) - self._removed

    def _held_message(self, tag: bytes, data: bytes) -> OldMessage:
        raw, exchange, routing_key = _parse(data) or (None, "", "")
        queue = _bound_queue(self._queues, exchange or "", routing_key)
        return self._message(raw, queue, (None, tag))

    def _message(self, raw: Any, queue: str | None, handle: tuple[str | None, bytes]) -> OldMessage:
        try:
            if raw["properties"].pop("body_encoding", None) == "base64":
                raw["body"] = base64.b64decode(raw["body"])
            digest = _digest(f"{queue}/{raw['properties'].pop('delivery_tag')}".encode())
        except (KeyError, TypeError, ValueError, AttributeError):
            return OldMessage(None, queue, "", handle)
        return OldMessage(raw, queue, digest, handle)

    def remove(self, messages: list[OldMessage]) -> None:
        with self._client.pipeline() as pipeline:
            for key, value in (message.handle for message in messages):
                if key:
                    pipeline.lrem(key, -1, value)
                else:
                    pipeline.hdel(self._held, value).zrem(self._held_index, value)
            pipeline.execute()
        self._removed += len(messages)

    def other_queues(self) -> dict[str, int]:
        pattern, sep = self._prefix + self._channel.keyprefix_queue % "*", self._channel.sep
        tables = self._client.scan_iter(pattern, count=1000, _type="set")
        bound = {m.decode().rpartition(sep)[2] for t in tables for m in self._client.smembers(t)}
        names = (name for name in bound - self._queues.keys() if not name.endswith(".pidbox"))
        return {name: size for name in sorted(names) if (size := self._size(name))}


def _parse(data: bytes) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(data)
    return None


class OldRabbitMQ:
    """A message that is not acknowledged goes back to its queue when the connection ends."""

    def __init__(self, connection: Any, queues: dict[str, Any]) -> None:
        self._queues, self._sizes = queues, {}
        for name in (*_DELAY_QUEUES, *queues):
            with contextlib.suppress(NotFound), connection.channel() as probe:
                self._sizes[name] = probe.queue_declare(name, passive=True).message_count
        self._channel = connection.channel()

    def count(self) -> int:
        return sum(self._sizes.values())

    def batches(self) -> Iterator[list[OldMessage]]:
        for name in self._sizes:
            batch, size = [], 0
            while message := self._channel.basic_get(name):
                batch.append(self._message(name, message))
                size += len(message.body)
                if len(batch) >= _BATCH or size > _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
            if batch:
                yield batch

    def _message(self, name: str, message: Any) -> OldMessage:
        properties, queue = dict(message.properties), name if name in self._queues else None
        headers = properties.pop("application_headers", None) or {}
        headers = {k: v for k, v in headers.items() if not k.startswith(_BROKERS_HEADERS)}
        route = {key: message.delivery_info[key] for key in ("exchange", "routing_key")}
        if name in _DELAY_QUEUES:
            queue = _bound_queue(self._queues, None, route["routing_key"].split(".", 28)[-1])
            route = {"exchange": "", "routing_key": queue}
        body = message.body.encode() if isinstance(message.body, str) else bytes(message.body)
        raw = {
            "content-type": properties.pop("content_type", None),
            "content-encoding": properties.pop("content_encoding", None),
            "headers": headers,
            "properties": properties | {"delivery_info": route},
            "body": body,
        }
        identity = queue, properties.get("message_id"), sorted(headers.items())
        digest, was_read = (
            _digest(repr(identity).encode() + body),
            message.delivery_info["redelivered"],
        )
        return OldMessage(raw, queue, digest, message.delivery_tag, was_read)

    def remove(self, messages: list[OldMessage]) -> None:
        for message in messages:
            self._channel.basic_ack(message.handle)

    def other_queues(self) -> dict[str, int]:
        return {}  # AMQP cannot list queues


_BROKERS_HEADERS = ("x-death", "x-first-death", "x-last-death", "x-delivery-count", "x-acquired")

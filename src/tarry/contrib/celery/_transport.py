"""A kombu transport that turns tasks into jobs. It only publishes: `tarry worker` runs them."""

import time
from queue import Empty
from typing import Any

from amqp.protocol import queue_declare_ok_t
from celery.utils.functional import maybe_list
from kombu.transport import virtual

from tarry._core.ids import new_id
from tarry._errors import ConfigError, InvalidArgument, StoreUnavailable
from tarry._stores.common.url import redact
from tarry._stores.contract import State
from tarry.contrib.celery import _bindings, _internals, _mailbox, _revocation, _sending
from tarry.contrib.celery._apps import SCHEME, CeleryOptions, shared_app
from tarry.contrib.celery._message import TaskMessage

_BINDINGS_KEPT = 2.0
_NO_CONSUMING = (
    "a tarry+ URL has no queue to consume {!r} from. Run `tarry worker` in place of "
    "`celery worker`, and `tarry dashboard` in place of Flower"
)


class StoreChannel(_internals.ChannelBase):
    def __init__(self, connection: Any, **options: Any) -> None:
        super().__init__(connection, **options)
        client = connection.client
        self._options = CeleryOptions.of(client.transport_options)
        # kombu splits a URL at each semicolon, but the parts can be the hosts of one store.
        url = (";".join(client.alt) or client.hostname).removeprefix(SCHEME)
        self._engine = shared_app(url, self._options)._engine
        self._bindings: list[_bindings.QueueBinding] = []
        self._bindings_until = 0.0

    def basic_publish(
        self, message: dict[str, Any], exchange: str, routing_key: str, **_: Any
    ) -> None:
        if exchange.endswith(".pidbox"):
            self._send_command(message)
            return
        properties = message["properties"]
        properties["delivery_info"] = {"exchange": exchange, "routing_key": routing_key}
        if (task := TaskMessage.of(message)) is None:
            if routing_key.startswith(("task.", "worker.")):  # an event for Celery's monitors
                return
            raise InvalidArgument("a tarry+ URL carries only Celery tasks, not other messages")
        # kombu passes the same properties when it tries again, so that stores no second job.
        job_ids = properties.setdefault("job_ids", {})
        task.properties.pop("job_ids", None)
        for queue in self._route(exchange, routing_key):
            job_id = job_ids.setdefault(queue, new_id())
            job = task.job(self._engine.core, job_id, queue, self._options.low_first)
            _sending.send(self._engine, task, job)

    def _route(self, exchange: str, routing_key: str) -> list[str]:
        if not exchange:
            return [routing_key]
        queues = self._bound(exchange, routing_key)
        if not queues or time.monotonic() >= self._bindings_until:
            self._bindings = _bindings.stored(self._engine.core.store)
            self._bindings_until = time.monotonic() + _BINDINGS_KEPT
            queues = self._bound(exchange, routing_key)
        if not queues:
            raise InvalidArgument(
                f"no queue is bound to the exchange {exchange!r} with the routing key "
                f"{routing_key!r}, so the task would be lost. Start a worker for its queue first"
            )
        return queues

    def _bound(self, exchange: str, routing_key: str) -> list[str]:
        declared = self.state.exchanges.get(exchange, {})
        stored = [binding for binding in self._bindings if binding.exchange == exchange]
        name = stored[0].kind if stored else declared.get("type", "direct")
        if (kind := self.exchange_types.get(name)) is None:
            raise ConfigError(f"a tarry+ URL cannot route through the {name} exchange {exchange!r}")
        table = [kind.prepare_bind(b.queue, exchange, b.routing_key, None) for b in stored]
        return sorted(kind.lookup(table + declared.get("table", []), exchange, routing_key, None))

    def _send_command(self, message: dict[str, Any]) -> None:
        letter = _mailbox.Letter.of(
            message["content-type"], message["content-encoding"], message["body"]
        )
        command = letter.load({letter.content_type})
        method, arguments = command["method"], command["arguments"]
        # Here and not in the workers, so that a revocation also holds while none is running.
        terminate = method == "terminate" or bool(arguments.get("terminate"))
        if method in ("revoke", "terminate"):
            _revocation.revoke_ids(self._engine, maybe_list(arguments["task_id"]) or (), terminate)
        elif method == "revoke_by_stamped_headers":
            stamps = arguments["headers"]
            if isinstance(stamps, list):  # from the command line
                stamps = dict(pair.split("=", 1) for pair in stamps)
            _revocation.revoke_stamps(self._engine, stamps, terminate)
        _mailbox.send_command(self._engine.core, letter)

    def basic_consume(self, queue: str, *args: Any, **options: Any) -> None:
        if not _is_for_replies(queue):
            raise ConfigError(_NO_CONSUMING.format(queue))
        super().basic_consume(queue, *args, **options)

    def next_message(self, queue: str) -> dict[str, Any]:
        if not _is_for_replies(queue):
            raise ConfigError(_NO_CONSUMING.format(queue))
        if (letter := _mailbox.take_reply(self._engine.core, queue.partition(".")[0])) is None:
            raise Empty
        message: dict[str, Any] = self.prepare_message(
            letter.body, 0, letter.content_type, letter.content_encoding,
            {"ticket": letter.ticket}, {"delivery_tag": new_id()},
        )  # fmt: skip
        return message

    def queue_declare(self, queue: str | None = None, passive: bool = False, **_: Any) -> Any:
        """Only a passive one counts the jobs. Each new connection makes the other kind."""
        counts = self._engine.core.store.count().get(queue or "", {}) if passive else {}
        return queue_declare_ok_t(queue, counts.get(State.READY, 0), 0)

    def queue_purge(self, queue: str, **_: Any) -> int:
        return _sending.purge(self._engine, queue)


def _is_for_replies(queue: str) -> bool:
    return ".reply." in queue and queue.endswith(".pidbox")


class StoreTransport(virtual.Transport):
    Channel = StoreChannel
    can_parse_url = True
    driver_type = driver_name = "tarry"
    polling_interval = 0.01
    connection_errors = (*virtual.Transport.connection_errors, StoreUnavailable)
    implements = virtual.Transport.implements.extend(
        exchange_type=frozenset({"direct", "topic", "fanout"})
    )

    def __init__(self, client: Any, **options: Any) -> None:
        super().__init__(client, **options)
        self.polling_interval = type(self).polling_interval  # not the old broker's

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        return SCHEME + (uri if include_password else redact(uri))

    def driver_version(self) -> str:
        return "N/A"

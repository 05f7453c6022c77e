"""Everything that is used of Celery's and kombu's private parts.

The extra `celery` bounds Celery's version for the sake of this module.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any

from celery import _state, states
from celery.app import amqp, backends, trace
from celery.backends import base
from celery.utils.functional import _regen
from kombu.serialization import registry
from kombu.transport import TRANSPORT_ALIASES, virtual
from kombu.utils import json

Meta = dict[str, Any]  # a task's state, result and traceback, as Celery's backends hold them


def register(transport: str, backend: str) -> None:
    """kombu has no entry point for transports."""
    TRANSPORT_ALIASES["tarry"], backends.BACKEND_ALIASES["tarry"] = transport, backend


def prepare_worker(celery: Any, hostname: str) -> None:
    trace.setup_worker_optimizations(celery, hostname)


def build_tracer(task: Any, hostname: str) -> Callable[..., Any]:
    """Through the module, and as late as possible, because Sentry replaces the function."""
    task.__trace__ = trace.build_tracer(task.name, task, task.app.loader, hostname, app=task.app)
    tracer: Callable[..., Any] = task.__trace__
    return tracer


def overrides(task: Any, method: str) -> bool:
    return bool(trace.task_has_custom(task, method))


@contextmanager
def as_current_task(task: Any, request: Any) -> Iterator[None]:
    """What is sent in the block has this task as its parent."""
    _state._task_stack.push(task)
    task.request_stack.push(request)
    try:
        yield
    finally:
        task.request_stack.pop()
        _state._task_stack.pop()


def forbid_waiting_for_results() -> None:
    _state._set_task_join_will_block(True)


def is_sending_callback() -> bool:
    """Whether Celery itself is sending what follows a task, such as the next link of a chain."""
    return bool(amqp._callback_publish_retry.get())


def is_lazy(results: object) -> bool:
    """Whether a chord's header is a generator that has not been read to its end."""
    return isinstance(results, _regen)


def chord_error(message: str, cause: object) -> Exception:
    error: Exception = base._create_chord_error_with_cause(message, cause)
    return error


def receivers(signal: Any, sender: object = None) -> Iterator[Any]:
    """A signal's functions: those that listen to `sender`, or with None all of them."""
    if sender is not None:
        yield from signal._live_receivers(sender)
        return
    for _, receiver in signal.receivers:
        if live := (receiver() if hasattr(receiver, "__callback__") else receiver):
            yield live


def set_ready(result: Any, meta: Meta) -> Meta:
    """Give an `AsyncResult` its final state. That calls the functions given to its `then`."""
    cached: Meta = result._cache or result._maybe_set_cache(dict(meta))
    return cached


def cached_meta(result: Any) -> Meta | None:
    meta: Meta | None = result._cache
    return meta


def is_plain_json(content_type: str, accept: set[str]) -> bool:
    """Whether kombu would decode this with its own JSON, and not with one of the project's."""
    return content_type in accept and registry._decoders.get(content_type) is json.loads


def redis_lists(channel: Any, queue: str) -> list[str]:
    """The keys of a queue in kombu's Redis transport, one for each step of priority."""
    return [channel._q_for_pri(queue, step) for step in channel.priority_steps]


class KeyValueBase(base.KeyValueStoreBackend):
    def write_state(self, task_id: str, meta: Meta, request: Any) -> None:
        raise NotImplementedError

    @cached_property
    def _is_extended(self) -> bool:
        return bool(self.app.conf.result_extended)

    def _success_meta(self, result: Any, request: Any) -> Meta:
        """What `_get_result_meta` gives, in a fifth of its time."""
        group, parent = getattr(request, "group", None), getattr(request, "parent_id", None)
        links = {"group_id": group, "parent_id": parent}
        return {
            "status": states.SUCCESS,
            "result": result,
            "traceback": None,
            "children": self.current_task_children(request),
            "date_done": datetime.now(self.app.timezone).isoformat(),
            **{name: value for name, value in links.items() if value},
        }

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **_: Any,
    ) -> Any:
        if state == states.SUCCESS and request and not self._is_extended:
            meta = self._success_meta(result, request)
        else:
            meta = self._get_result_meta(result, state, traceback, request)
        meta["task_id"] = task_id = str(task_id)
        self.write_state(task_id, meta, request)
        return result


class ChannelBase(virtual.Channel):
    def next_message(self, queue: str) -> dict[str, Any]:
        raise NotImplementedError

    def _get(self, queue: str, timeout: float | None = None) -> dict[str, Any]:
        return self.next_message(queue)

    def _delete(self, queue: str, *_: Any, **__: Any) -> None:
        """kombu's own would purge the queue."""

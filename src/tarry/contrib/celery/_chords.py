"""Chords. A record counts the members that have ended, and each member leaves its value.

The transaction that counts the last member adds a join job. That job's outcome sends the
callback. So the callback is sent once, wherever a worker dies.
"""

import contextlib
import hashlib
import logging
import math
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from celery import maybe_signature, states
from celery.app.task import Context
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result
from kombu import serialization

from tarry._core.paging import records
from tarry._jobs.state.transaction import JobTransaction
from tarry.contrib.celery import _internals, _writes
from tarry.contrib.celery._message import TaskMessage, key_of
from tarry.contrib.celery._outbox import Outbox
from tarry.contrib.celery._writes import ChordCount, ChordPart, Writes, chord_key, parts_prefix

log = logging.getLogger("tarry")

_INHERITED = ("task", "id", "root_id", "traceparent", "tracestate", "sentry-trace", "baggage")


def change(backend: Any, group: str, size: int | None = None, added: int = 0) -> None:
    key, ttl = chord_key(key_of(group)), backend.chord_expires

    def decide(tx: JobTransaction) -> None:
        count = tx.load_record(key, ChordCount) or ChordCount()
        if count.complete and not added:  # a frozen chord is applied again
            count = ChordCount()
        count.size, count.added = count.size if size is None else size, count.added + added
        tx.save_record(key, count, tx.now + ttl if ttl else None)

    backend.engine.transact(decide, records=[key])


def add_part(backend: Any, request: Any, state: str, result: Any) -> None:
    group, index, box = key_of(request.group), request.group_index, Outbox.on(backend.engine)
    member = hashlib.sha256(f"{index}/{request.id}".encode()).hexdigest()[:32]
    value = backend.encode([index, request.id, state, backend.encode_result(result, state)])
    key = parts_prefix(group) + member
    part = ChordPart(group, key, backend.seal(value), backend.chord_expires, None, "")
    if box is None:  # no job of this store is running, so no worker would take a join job
        if _writes.commit(backend.engine, Writes(parts=[part])):
            _writes.commit(backend.engine, Writes(joined=join(backend, group, request.chord)))
        return
    part.callback, part.queue = _callback_message(request.chord, box.message), box.queue
    box.writes.parts.append(part)
    if not box.is_ending:
        box.flush()


def _callback_message(signature: Any, member: TaskMessage | None) -> TaskMessage:
    if member is None:
        return TaskMessage({}, {}, *serialization.dumps(signature, "json"))
    headers = {name: v for name in _INHERITED if isinstance(v := member.headers.get(name), str)}
    priority = {"priority": member.properties.get("priority")}
    serializer = serialization.registry.type_to_name[member.content_type]
    return TaskMessage(headers, priority, *serialization.dumps(signature, serializer))


@contextlib.contextmanager
def as_last_member(celery: Any, message: TaskMessage) -> Iterator[None]:
    """In Celery that member sends the callback, which gets its parent and its trace from there."""
    headers = message.headers
    with contextlib.ExitStack() as stack:
        if task := celery.tasks.get(headers.get("task")):
            request = Context(headers, called_directly=False, delivery_info=message.properties)
            stack.enter_context(_internals.as_current_task(task, request))
        if "opentelemetry.instrumentation.celery" in sys.modules:
            from opentelemetry import context, propagate

            stack.callback(context.detach, context.attach(propagate.extract(headers)))
        if "sentry-trace" in headers and (sentry := sys.modules.get("sentry_sdk")):
            for scope in map(stack.enter_context, (sentry.isolation_scope(), sentry.new_scope())):
                scope.generate_propagation_context(headers)
        yield


def join(backend: Any, group: str, signature: Any) -> tuple[str, list[str]] | None:
    """Send the callback of a complete chord, or fail it. Return the value for `Writes.joined`."""
    store, key = backend.engine.core.store, chord_key(group)
    count = msgspec.json.decode(store.read([key]).get(key, b"{}"), type=ChordCount)
    if count.joined or (count.size is not None and not count.complete):
        return None
    parts = {record.key: record.value for record in records(store, parts_prefix(group))}
    callback = maybe_signature(signature, app=backend.app)
    header = GroupResult.restore(group, backend=backend, app=backend.app)
    try:
        try:
            if not parts or len(parts) < count.done:
                raise ChordError("the results of some members have expired")
            values = _nested_values(header) if header else _values(backend, list(parts.values()))
        except ChordError:
            raise
        except Exception as error:
            raise _internals.chord_error(f"Join error: {error!r}", None) from error
        try:
            callback.delay(values)
        except Exception as error:
            raise ChordError(f"Callback error: {error!r}") from error
    except ChordError as error:
        log.warning("The chord %s has failed: %s", group, error)
        backend.chord_error_from_stack(callback, error)
    return group, list(parts)


def _nested_values(header: Any) -> Any:
    with allow_join_result():
        return header.join_native(timeout=header.app.conf.result_chord_join_timeout)


def _values(backend: Any, stored: list[bytes]) -> list[Any]:
    parts = [backend.decode(backend.unseal(value)) for value in stored]
    values = []
    for _, task_id, state, value in sorted(parts, key=lambda p: math.inf if p[0] is None else p[0]):
        if state in states.EXCEPTION_STATES:
            value = backend.exception_to_python(value)
        if state in states.PROPAGATE_STATES:
            raise _internals.chord_error(f"Dependency {task_id} raised {value!r}", value)
        values.append(value)
    return values

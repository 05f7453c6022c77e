"""A Celery result backend on a store's records."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from celery import states
from celery.result import GroupResult, ResultSet
from kombu.exceptions import EncodeError
from kombu.utils import json
from kombu.utils.encoding import ensure_bytes

from tarry._errors import StoreUnavailable, TooLarge
from tarry._stores.common.url import redact
from tarry._stores.contract import Transaction
from tarry.contrib.celery import _chords, _internals, _sending, _waiting, _writes
from tarry.contrib.celery._apps import SCHEME, CeleryOptions, shared_app
from tarry.contrib.celery._internals import Meta
from tarry.contrib.celery._message import check_size, key_of
from tarry.contrib.celery._outbox import Outbox
from tarry.contrib.celery._writes import OTHER, RESULTS, SUCCEEDED, ResultWrite, Writes

Callback = Callable[..., object] | None


class StoreBackend(_internals.KeyValueBase):
    key_t = str
    supports_autoexpire = supports_native_join = True
    supports_result_compression = supports_failure_expires = True
    is_async = True

    def __init__(self, app: Any, url: str, **options: Any) -> None:
        super().__init__(app, url=url, **options)
        conf = app.conf
        given = {**(conf.broker_transport_options or {})}
        given.update(conf.result_backend_transport_options or {})
        self.engine = shared_app(url, CeleryOptions.of(given))._engine
        self._has_plain_json = self.encoder is json.dumps and not self.compression
        self._failure_expires = self.prepare_expires(conf.result_failure_expires)

    def __reduce__(self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Any:
        return super().__reduce__(args, {**(kwargs or {}), "url": self.url})

    def as_uri(self, include_password: bool = False) -> str:
        return SCHEME + (self.url if include_password else redact(self.url))

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return isinstance(exc, StoreUnavailable)

    # Records

    def get_key_for_task(self, task_id: object, key: str = "") -> str:
        if not task_id:
            raise ValueError(f"task_id must not be empty. Got {task_id} instead.")
        return RESULTS + key_of(task_id)

    def get_key_for_group(self, group_id: object, key: str = "") -> str:
        return f"celery/group/{key_of(group_id)}"

    def seal(self, encoded: str | bytes, mark: bytes = OTHER) -> bytes:
        value = mark + self.engine.core.cipher.seal(ensure_bytes(encoded))
        try:
            check_size(self.engine.core, value, "the result")
        except TooLarge as error:
            raise EncodeError(str(error)) from None  # which Celery turns into the task's failure
        return value

    def unseal(self, value: bytes) -> bytes:
        return self.engine.core.cipher.open(value[1:])

    def get(self, key: str) -> bytes | None:
        return self.mget([key])[0]

    def mget(self, keys: list[str]) -> list[bytes | None]:
        found = self.engine.core.store.read(keys)
        return [self.unseal(found[key]) if key in found else None for key in keys]

    def set(self, key: str, value: str | bytes) -> None:
        write = ResultWrite(key, self.seal(value), self.expires, guarded=False)
        _writes.commit(self.engine, Writes([write]))

    def delete(self, key: str) -> None:
        def decide(tx: Transaction) -> None:
            tx.delete(key)

        self.engine.core.store.transact(decide)

    # States

    def _encode_state(self, meta: Meta) -> str | bytes:
        """kombu takes several times longer over the commonest results, for the same JSON."""
        is_simple = meta["result"] is None or type(meta["result"]) in (bool, int)
        if is_simple and self._has_plain_json and not meta["children"] and "args" not in meta:
            with contextlib.suppress(ValueError):  # thousands of digits, or half a surrogate pair
                return msgspec.json.encode(meta)
        encoded: str | bytes = self.encode(meta)
        return encoded

    def write_state(self, task_id: str, meta: Meta, request: Any) -> None:
        state, box = meta["status"], Outbox.on(self.engine)
        value = self.seal(self._encode_state(meta), SUCCEEDED if state == states.SUCCESS else OTHER)
        ttl = self._failure_expires if state == states.FAILURE else self.expires
        write = ResultWrite(self.get_key_for_task(task_id), value, ttl, guarded=True)
        if box is None:
            _writes.commit(self.engine, Writes([write]))
            return
        if task_id == box.task_id and state == states.SUCCESS:
            write.guarded, box.may_have_succeeded = box.may_have_succeeded, True
        box.writes.results.append(write)
        if not box.is_ending:
            box.flush()

    def mark_as_done(
        self, task_id: str, result: Any, request: Any = None, *a: Any, **k: Any
    ) -> None:
        box = Outbox.on(self.engine)
        if box is None or task_id != box.task_id or request is None:
            super().mark_as_done(task_id, result, request, *a, **k)
            return
        box.is_ending = True
        try:
            super().mark_as_done(task_id, result, request, *a, **k)
        finally:
            box.is_ending = False
        if box.is_observed:
            box.flush()

    # Waiting

    def _states(
        self,
        task_ids: Iterable[str],
        timeout: float | None,
        interval: float | None,
        on_message: Callback,
        on_interval: Callback,
        parents: Iterable[str] = (),
    ) -> Iterator[tuple[str, Meta]]:
        """Yield each task with its state, once it is ready."""
        ids = {self.get_key_for_task(task_id): task_id for task_id in task_ids}
        waiting, others = {*ids}, map(self.get_key_for_task, parents)
        store = self.engine.core.store
        for key, value in _waiting.changes(store, waiting, timeout, interval, on_interval, others):
            meta = self.decode_result(self.unseal(value))
            if on_message:
                on_message(meta)
            if meta["status"] in states.READY_STATES:
                waiting.discard(key)
                yield ids[key], meta

    def wait_for_pending(
        self,
        result: Any,
        timeout: float | None = None,
        interval: float = 0.5,
        no_ack: bool = True,
        on_message: Callback = None,
        on_interval: Callback = None,
        callback: Callback = None,
        propagate: bool = True,
    ) -> Any:
        parents, node = [], result
        while node := node.parent:
            parents.append(node.id)
        ready = self._states([result.id], timeout, interval, on_message, on_interval, parents)
        for _, meta in ready:
            if on_interval and meta["status"] in states.PROPAGATE_STATES:
                on_interval()  # which raises a parent's own error, in place of a ChordError
            _internals.set_ready(result, meta)
        return result.maybe_throw(propagate=propagate, callback=callback)

    def wait_for(
        self,
        task_id: str,
        timeout: float | None = None,
        interval: float = 0.5,
        no_ack: bool = True,
        on_interval: Callback = None,
    ) -> Meta:
        return dict(self._states([task_id], timeout, interval, None, on_interval))[task_id]

    def iter_native(
        self,
        result: Any,
        timeout: float | None = None,
        interval: float = 0.5,
        no_ack: bool = True,
        on_message: Callback = None,
        on_interval: Callback = None,
    ) -> Iterator[tuple[str, Any]]:
        members: dict[str, list[Any]] = {}
        groups = [member for member in result.results if isinstance(member, ResultSet)]
        for member in result.results:
            if isinstance(member, ResultSet):
                continue
            if meta := _internals.cached_meta(member):
                yield member.id, meta
            else:
                members.setdefault(member.id, []).append(member)
        # The caller waits for the members of an inner group without a timeout, so wait here.
        inner = {leaf.id for group in groups for leaf in _leaves(group)}
        ids = members.keys() | inner
        for task_id, meta in self._states(ids, timeout, interval, on_message, on_interval):
            for member in members.get(task_id, ()):
                yield task_id, _internals.set_ready(member, meta)
        for group in groups:
            yield group.id, group.results

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float = 0.5,
        on_message: Callback = None,
        on_interval: Callback = None,
        max_iterations: int | None = None,
        **options: Any,
    ) -> Iterator[tuple[str, Meta]]:
        if not max_iterations:
            return self._states(task_ids, timeout, interval, on_message, on_interval)
        ready: Iterator[tuple[str, Meta]] = super().get_many(
            task_ids, timeout, interval, True, on_message, on_interval, max_iterations, **options
        )
        return ready

    # Chords

    def apply_chord(self, header_result_args: tuple[str, Any], body: Any, **_: Any) -> None:
        group, results = header_result_args
        _chords.change(self, group)
        if not _internals.is_lazy(results):
            if any(isinstance(result, GroupResult) for result in results):
                self.app.GroupResult(group, results).save(backend=self)  # for its shape
            _sending.begin_header(group)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        _sending.end_header(group_id)
        _chords.change(self, group_id, size=chord_size)

    def add_to_chord(self, chord_id: str, result: Any) -> None:
        _chords.change(self, chord_id, added=1)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if request.group and request.id:
            _chords.add_part(self, request, state, result)


def _leaves(group: Any) -> Iterator[Any]:
    for member in group.results:
        if isinstance(member, ResultSet):
            yield from _leaves(member)
        elif not member.ignored:
            yield member

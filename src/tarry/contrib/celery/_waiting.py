"""Waiting for results. A notification ends a wait, and a slow poll covers lost ones."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

from celery.exceptions import TimeoutError as CeleryTimeout

from tarry._errors import StoreUnavailable
from tarry._forking import reset_after_fork
from tarry._stores.contract import Store
from tarry.contrib.celery._writes import RESULTS_CHANNEL, bit_of

_EVERYTHING = -1
_POLL = 1.0


class _ResultWaiter:
    def __init__(self, bits: int) -> None:
        self.bits, self.changed, self.woken = bits, 0, threading.Event()


class _ResultListener:
    """A process's one subscription to a store's results. It begins with the first wait."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._waiters: set[_ResultWaiter] = set()
        self._is_listening = False

    @contextlib.contextmanager
    def waiter(self, store: Store, bits: int) -> Iterator[_ResultWaiter]:
        waiter = _ResultWaiter(bits)
        with self._lock:
            self._waiters.add(waiter)
            if not self._is_listening:
                self._is_listening = True
                store.listen(RESULTS_CHANNEL, self._notify)
        try:
            yield waiter
        finally:
            with self._lock:
                self._waiters.discard(waiter)

    def _notify(self, message: str) -> None:
        changed = int(message, 16) if message else _EVERYTHING
        with self._lock:
            for waiter in self._waiters:
                if changed & waiter.bits:
                    waiter.changed |= changed
                    waiter.woken.set()

    def take(self, waiter: _ResultWaiter) -> int:
        with self._lock:
            changed, waiter.changed = waiter.changed, 0
            waiter.woken.clear()
        return changed


_listeners: weakref.WeakKeyDictionary[Store, _ResultListener] = weakref.WeakKeyDictionary()


def changes(
    store: Store,
    waiting: set[str],
    timeout: float | None,
    interval: float | None,
    on_interval: Callable[[], object] | None,
    also_woken_by: Iterable[str] = (),
) -> Iterator[tuple[str, bytes]]:
    """Yield each new value of the records in `waiting`, until the caller has emptied that set."""
    start = time.monotonic()
    deadline = math.inf if timeout is None else start + timeout
    bits = {key: bit_of(key) for key in (*waiting, *also_woken_by)}
    seen: dict[str, bytes] = {}
    listener = _listeners.get(store) or _listeners.setdefault(store, _ResultListener())
    changed, poll_at = _EVERYTHING, start
    with listener.waiter(store, sum(set(bits.values()))) as waiter:
        while waiting:
            began = time.monotonic()
            if began >= min(poll_at, deadline):
                slowest = min(interval or _POLL, _POLL) if on_interval else _POLL
                pause = slowest if store.pushes else min(0.005 + (began - start) / 10, 0.25)
                changed, poll_at = _EVERYTHING, began + pause
            try:
                found = store.read([key for key in waiting if bits[key] & changed])
            except StoreUnavailable:
                if time.monotonic() >= deadline:
                    raise
                found = {}
            took = time.monotonic() - began
            for key, value in found.items():
                if seen.get(key) != value:
                    seen[key] = value
                    yield key, value
            if not waiting:
                return
            if on_interval:
                on_interval()
            if began >= deadline:
                raise CeleryTimeout("The operation timed out.")
            if len(waiting) > 1:  # a large group must not keep the store busy with its reads
                time.sleep(min(2 * took, _POLL, max(deadline - time.monotonic(), 0)))
            waiter.woken.wait(min(poll_at, deadline) - time.monotonic())
            changed = listener.take(waiter)

"""Durable reminders: follow-up work that is recorded in the same change that calls for it."""

import logging
import threading
from collections.abc import Callable, Iterable
from time import monotonic

from tarry._core.core import Core
from tarry._errors import StoreUnavailable
from tarry._jobs.change import Change

log = logging.getLogger("tarry")

CHANNEL = "timers"
_PREFIX = "timer/"
_AT_ONCE = 500
_HEAD_START = 2.0  # for whoever made the change, before workers take the follow-up as dropped
_FOLLOW_UP_FOR = 1.0
_POLL = 1.0


def set_timer(change: Change, kind: str, subject: str, at: float | None = None) -> None:
    """Have the handler of `kind` called with `subject` at least once: at `at`, or at once."""
    due = change.now + _HEAD_START if at is None else at
    key = f"{_PREFIX}{due:020.6f}/{kind}/{subject}"
    change.tx.put(key, b"")
    change.timers[key] = 0 if at is None else max(at - change.now, 1e-6)


class Timers:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.handlers: dict[str, Callable[[list[str]], None]] = {}
        self._local = threading.local()

    def follow_up(self, change: Change) -> None:
        """Do what a committed change wants done at once. Workers finish whatever is left."""
        if any(0 < delay < _POLL for delay in change.timers.values()):
            self._core.store.publish(CHANNEL)
        keys = [key for key, delay in change.timers.items() if not delay]
        if hasattr(self._local, "keys"):  # a handler's own change: loop instead of recursing
            self._local.keys += keys
            return
        self._local.keys, deadline = keys, monotonic() + _FOLLOW_UP_FOR
        try:
            while self._local.keys and monotonic() < deadline:
                keys, self._local.keys = self._local.keys[:_AT_ONCE], self._local.keys[_AT_ONCE:]
                self._fire(keys)
        except StoreUnavailable as error:
            log.debug("Leaving follow-up work to the workers: %s", error)
        finally:
            del self._local.keys

    def run_due(self, dropped_too: bool = False) -> float:
        """Fire due timers, and return the time until it is worth looking again."""
        store = self._core.store
        after = None
        while records := store.scan(_PREFIX, _AT_ONCE, after, values=False):
            now = store.now() + (_HEAD_START if dropped_too else 0)
            due = [record.key for record in records if _due(record.key) <= now]
            # A kind from a newer version stays for a worker that knows it.
            if known := [key for key in due if key.split("/", 3)[2] in self.handlers]:
                self._fire(known)
                return 0
            if len(due) < len(records):
                return min(_POLL, _due(records[len(due)].key) - now)
            after = records[-1].key
        return _POLL

    def _fire(self, keys: Iterable[str]) -> None:
        subjects: dict[str, dict[str, None]] = {}
        for key in keys:
            _, _, kind, subject = key.split("/", 3)
            subjects.setdefault(kind, {})[subject] = None
        for kind, of_kind in subjects.items():
            self.handlers[kind](list(of_kind))
        self._core.store.transact(lambda tx: tx.deletes.update(keys))


def _due(key: str) -> float:
    return float(key.split("/", 2)[1])

"""Durable reminders: follow-up work that is recorded in the same change that calls for it."""

import logging
import threading
from collections.abc import Callable, Sequence
from time import monotonic

from tarry._core.core import Core
from tarry._errors import StoreUnavailable
from tarry._forking import reset_after_fork
from tarry._jobs.change import Change
from tarry._jobs.splitting import split_around_locks
from tarry._stores.contract import Transaction

log = logging.getLogger("tarry")

CHANNEL = "timers"
_PREFIX = "timer/"
_AT_ONCE = 500
_HEAD_START = 2.0  # for whoever made the change, before workers take the follow-up as dropped
_FOLLOW_UP_FOR = 1.0
_POLL = 1.0
_RETRY_AFTER = 2.0
_FOLLOW_UP = b"1"  # the value of a timer that may fire before its time


def timer_key(kind: str, subject: str, due: float) -> str:
    return f"{_PREFIX}{due:020.6f}/{kind}/{subject}"


def set_timer(change: Change, kind: str, subject: str, at: float | None = None) -> None:
    """Have the handler of `kind` called with `subject` at least once: at `at`, or at once."""
    due = change.now + _HEAD_START if at is None else at
    key = timer_key(kind, subject, due)
    change.tx.put(key, _FOLLOW_UP if at is None else b"")
    change.timers[key] = 0 if at is None else max(at - change.now, 1e-6)


class Timers:
    """A handler must not wait for locks. If it raises, its timers fire again a little later."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.handlers: dict[str, Callable[[list[str]], None]] = {}
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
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

    def run_due(self, follow_ups_too: bool = False) -> float:
        """Fire due timers, and return the time until it is worth looking again."""
        store = self._core.store
        after = None
        while records := store.scan(_PREFIX, _AT_ONCE, after):
            now = store.now()
            early = now + _HEAD_START if follow_ups_too else now
            due = [r.key for r in records if _due(r.key) <= (early if r.value else now)]
            # A kind from a newer release stays for a worker that knows it.
            if known := [key for key in due if _kind(key) in self.handlers]:
                self._fire(known)
                return 0
            if _due(records[-1].key) > early or len(records) < _AT_ONCE:
                return min([_POLL, *(_due(r.key) - now for r in records if _due(r.key) > now)])
            after = records[-1].key
        return _POLL

    def are_late(self) -> bool:
        """Whether workers have fallen behind with the timers."""
        store = self._core.store
        records = store.scan(_PREFIX, _AT_ONCE, values=False)
        first = next((r.key for r in records if _kind(r.key) in self.handlers), None)
        return first is not None and _due(first) < store.now() - _POLL

    def _fire(self, keys: Sequence[str]) -> None:
        subjects: dict[str, dict[str, None]] = {}
        for key in keys:
            _, _, kind, subject = key.split("/", 3)
            subjects.setdefault(kind, {})[subject] = None
        again = [(kind, s) for kind in subjects for s in self._call(kind, list(subjects[kind]))]

        def decide(tx: Transaction) -> None:
            tx.deletes.update(keys)
            for kind, subject in again:
                tx.put(timer_key(kind, subject, tx.now + _RETRY_AFTER), b"")

        self._core.store.transact(decide)

    def _call(self, kind: str, subjects: list[str]) -> list[str]:
        """Call the handler. Return the subjects that it could not handle."""
        try:
            return split_around_locks(subjects, lambda some: self.handlers[kind](list(some))).locked
        except StoreUnavailable as error:
            if hasattr(self._local, "keys"):  # follow-up work: its caller has waited long enough
                raise
            log.warning("The %r timers will fire again: %s", kind, error)  # as on a full store
            return subjects
        except Exception:
            if len(subjects) > 1:  # one bad subject must not hold up the others
                return [again for subject in subjects for again in self._call(kind, [subject])]
            log.exception("The %r timer of %r failed, and will fire again", kind, subjects[0])
            return subjects


def _kind(key: str) -> str:
    return key.split("/", 3)[2]


def _due(key: str) -> float:
    return float(key.split("/", 2)[1])

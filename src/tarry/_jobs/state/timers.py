"""Stored timers. A transaction sets one for work that must follow it, now or later."""

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from tarry._core.core import Core
from tarry._errors import StoreUnavailable
from tarry._jobs.state.splitting import split_around_locks
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import Transaction
from tarry._stores.partial_outage import partial_lists

log = logging.getLogger("tarry")

CHANNEL = "timers"
_PREFIX = "timer/"
_AT_ONCE = 500
_FIRST_PAGE = 16  # it is read every second, however many timers are set for later
# The process that set a follow-up timer fires it itself. Workers wait this long before they do.
_HEAD_START = 2.0
_FOLLOW_UP_FOR = 1.0
_POLL = 1.0
_RETRY_AFTER = 2.0
_FOLLOW_UP = b"1"  # the value of a timer that may fire before its time

# Set while follow-up work is being done: the keys of the timers that are still to fire.
_follow_ups: ContextVar[list[str] | None] = ContextVar("tarry.follow_ups", default=None)


def timer_key(kind: str, subject: str, due: float) -> str:
    return f"{_PREFIX}{due:020.6f}/{kind}/{subject}"


def set_timer(tx: JobTransaction, kind: str, subject: str, at: float | None = None) -> None:
    """Have the handler of `kind` called with `subject` at least once: at `at`, or at once."""
    due = tx.now + _HEAD_START if at is None else at
    key = timer_key(kind, subject, due)
    tx.put(key, _FOLLOW_UP if at is None else b"")
    tx.timers[key] = 0 if at is None else max(at - tx.now, 1e-6)


class Timers:
    """A handler must not wait for locks. If it raises, its timers fire again a little later."""

    def __init__(self, core: Core, monotonic: Callable[[], float]) -> None:
        self._core, self._monotonic = core, monotonic
        self.shortest = _POLL  # of the timers that must be on time without a notification
        self.handlers: dict[str, Callable[[list[str]], None]] = {}

    def follow_up(self, tx: JobTransaction) -> None:
        """Do the follow-up work of a committed transaction. Workers do whatever is left."""
        if any(0 < delay < _POLL for delay in tx.timers.values()):
            self._core.store.publish(CHANNEL)
        keys = [key for key, delay in tx.timers.items() if not delay]
        if (outer := _follow_ups.get()) is not None:  # called from a handler: do not recurse
            outer += keys
            return
        reset, deadline = _follow_ups.set(keys), self._monotonic() + _FOLLOW_UP_FOR
        try:
            while keys and self._monotonic() < deadline:
                part, keys[:] = keys[:_AT_ONCE], keys[_AT_ONCE:]
                self._fire(part)
        except StoreUnavailable as error:
            log.debug("Leaving follow-up work to the workers: %s", error)
        finally:
            _follow_ups.reset(reset)

    @partial_lists()
    def run_due(self, follow_ups_too: bool = False) -> float:
        """Fire due timers, and return the time until it is worth looking again."""
        store = self._core.store
        after, size = None, _FIRST_PAGE
        poll = _POLL if store.pushes else min(_POLL, self.shortest + 0.1)
        while records := store.scan(_PREFIX, size, after):
            now = store.now()
            early = now + _HEAD_START if follow_ups_too else now
            if len(records) == size < _AT_ONCE and _due(records[-1].key) <= early:
                size = _AT_ONCE
                continue
            due = [r.key for r in records if _due(r.key) <= (early if r.value else now)]
            # A kind from a newer release stays for a worker that knows it.
            if known := [key for key in due if _kind(key) in self.handlers]:
                self._fire(known)
                return 0
            if _due(records[-1].key) > early or len(records) < size:
                return min([poll, *(_due(r.key) - now for r in records if _due(r.key) > now)])
            after = records[-1].key
        return poll

    def are_late(self) -> bool:
        """Whether workers have fallen behind with the timers."""
        store = self._core.store
        records = store.scan(_PREFIX, _FIRST_PAGE, values=False)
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
            if _follow_ups.get() is not None:  # follow-up work: its caller has waited long enough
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

"""Enqueueing one job in one round trip, by guessing what its transaction would read.

The hooks run on guessed records and an estimate of the store's time. `Store.insert_if` applies
their writes only if the guess holds. So a wrong guess costs a round trip, and nothing else.
"""

from collections.abc import Callable, Collection
from typing import TypeVar

from tarry._core.core import Core
from tarry._errors import TarryError
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import JOBS_CHANNEL, RecordChange, State, Transaction

T = TypeVar("T")

_DRIFT = 0.999  # the estimate must not pass the store's clock, even if ours runs a little faster
_MAX_KEYS = 4096
_MAX_VALUE_BYTES = 8192
_SKIP_WHEN_CONTENDED = 20  # enqueues that do not guess, after a record changed twice in a row


class OptimisticEnqueue:
    """Threads share it without a lock, because a lost update only spoils a guess."""

    def __init__(self, core: Core, monotonic: Callable[[], float]) -> None:
        self._core, self._monotonic = core, monotonic
        self._reading: tuple[float, float] | None = None  # the store's clock, and ours just after
        # Records that the last enqueue found, as it left them. Any other is guessed to be absent.
        self._values: dict[str, bytes] = {}
        self._skips: dict[str, int] = {}

    def commit(
        self,
        decide: Callable[[JobTransaction], T],
        keys: Collection[str],
        transact: Callable[[Callable[[JobTransaction], T]], T],
    ) -> T:
        """Apply `decide`, which reads no job. `transact` does that if no guess works."""
        if not self._is_contended(keys) and (done := self._guess(decide, set(keys))):
            return done[0]
        attempts: list[tuple[dict[str, bytes], Transaction, float]] = []

        def observed(tx: JobTransaction) -> T:
            attempts.append((dict(tx.raw.records), tx.raw, self._monotonic()))
            return decide(tx)

        result = transact(observed)
        found, raw, read_at = attempts[-1]
        self._reading = raw.now, read_at
        self._remember(keys, found, raw)
        return result

    def _guess(self, decide: Callable[[JobTransaction], T], keys: set[str]) -> tuple[T] | None:
        if self._reading is None:
            return None
        store = self._core.store
        records = {key: value for key in keys if (value := self._values.get(key)) is not None}
        for were_read in (False, True):  # a refusal brings the records for the second try
            store_time, read_at = self._reading
            raw = Transaction(store_time + _DRIFT * (self._monotonic() - read_at), {}, {**records})
            tx = JobTransaction(raw, set(), keys, in_user_transaction=False)
            try:
                result = decide(tx)
                tx.place()
                tx.flush()
            except TarryError:
                return None  # the guess may be its only cause
            if tx.has_missed or raw.deletes or raw.unblocks:
                return None
            if were_read and not (raw.added or raw.puts):  # a duplicate
                self._remember(keys, records, raw)
                return (result,)
            if (changes := _changes(raw, keys | tx.new_records, records)) is None:
                return None
            (job,) = raw.added.values()
            if (answer := store.insert_if(job, changes)) is None:
                return None
            self._reading = answer.now, self._monotonic()
            if answer.inserted:
                self._remember(keys, records, raw)
                for notification in tx.notifications:
                    store.publish(JOBS_CHANNEL, notification)
                return (result,)
            records = {key: value for key, value in answer.records.items() if key in keys}
        if len(self._skips) >= _MAX_KEYS:
            self._skips = {}
        self._skips |= dict.fromkeys(keys, _SKIP_WHEN_CONTENDED)
        return None

    def _is_contended(self, keys: Collection[str]) -> bool:
        for key in keys:
            if left := self._skips.pop(key, 0):
                self._skips[key] = left - 1
                return True
        return False

    def _remember(self, keys: Collection[str], found: dict[str, bytes], raw: Transaction) -> None:
        # A record that was absent is likely to be absent again, because its job deletes it.
        for key in keys:
            value = raw.records.get(key) if raw.added and key in found else None
            if value is None or len(value) > _MAX_VALUE_BYTES:
                self._values.pop(key, None)
                continue
            if len(self._values) >= _MAX_KEYS:
                self._values = {}
            self._values[key] = value


def _changes(
    raw: Transaction, keys: set[str], records: dict[str, bytes]
) -> list[RecordChange] | None:
    """Return the arguments for `Store.insert_if`, or None if it cannot make these writes."""
    if len(raw.added) != 1 or not keys - records.keys() <= raw.puts.keys() <= keys:
        return None
    (job,) = raw.added.values()
    if job.state not in (State.READY, State.WAITING) or job.run_at != raw.now:
        return None
    return [
        RecordChange(key, records.get(key), *raw.puts.get(key, (None, None)))
        for key in sorted(keys)
    ]

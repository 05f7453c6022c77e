"""Running a function in a `JobTransaction`, and loading what it turns out to need."""

import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from msgspec.structs import replace

from tarry._jobs.state import lines
from tarry._jobs.state.lines import Peek
from tarry._jobs.state.transaction import COMMIT_EXPECTED, JobTransaction, PayloadNotRead
from tarry._stores.contract import (
    JOBS_CHANNEL,
    Finishing,
    JobRow,
    Line,
    RecordLocked,
    Store,
    Transaction,
)

T = TypeVar("T")

# Workers hold a job for milliseconds. A lock that outlasts these waits belongs to a user.
_LOCK_RETRIES = (0.002, 0.005, 0.01, 0.03, 0.1)


class _ReadMore(Exception):
    """The function asked for something that was not loaded."""


class _MaybeLocked(Exception):
    """Jobs that the function needs were not returned. They may be locked, or may not exist."""

    def __init__(self, ids: set[str]) -> None:
        self.ids = ids


class _Decider(Generic[T]):
    """A function, and the jobs and records that it is known to read."""

    def __init__(
        self,
        decide: Callable[[JobTransaction], T],
        jobs: Iterable[str],
        records: Iterable[str],
        in_user_transaction: bool = False,
    ) -> None:
        self._decide, self._in_user_transaction = decide, in_user_transaction
        self.jobs, self.records = set(jobs), set(records)
        # Set where locked jobs are skipped: the jobs that the function may take to be absent.
        self.may_be_absent: set[str] | None = None
        self.payloads = True
        self.peeks: dict[Line, Peek] = {}
        self.lines: set[Line] = set()

    def peek(self, store: Store) -> None:
        self.peeks |= lines.peek(store, sorted(self.lines - self.peeks.keys(), key=repr))

    def __call__(self, raw: Transaction) -> tuple[T, JobTransaction]:
        if self.may_be_absent is not None and (
            ids := self.jobs - raw.jobs.keys() - self.may_be_absent
        ):
            raise _MaybeLocked(ids)
        tx = JobTransaction(raw, self.jobs, self.records, self._in_user_transaction)
        tx.has_payloads, tx.peeks = self.payloads, self.peeks
        try:
            result = self._decide(tx)
            tx.place()
        finally:
            # Its result or its error may depend on something that only seemed to be absent.
            if tx.has_missed:
                self.lines |= tx.missed_lines
                self.jobs = self.jobs | tx.missed_jobs
                self.records = self.records | tx.missed_records
                raise _ReadMore
        tx.flush()
        return result, tx


def commit(
    store: Store,
    decide: Callable[[JobTransaction], T],
    jobs: Iterable[str] = (),
    records: Iterable[str] = (),
    skip_locked: bool = False,
    wait: bool = True,
    finishing: Finishing | None = None,
    payloads: bool = True,
    peeks: Iterable[Line] = (),
) -> tuple[T, JobTransaction]:
    """Apply `decide`. Naming its jobs and records in advance saves round trips.

    With `wait=False`, anything that stays locked raises `RecordLocked`. `skip_locked` does the
    same, except that a locked job among `jobs` looks absent. The ending of a job that `decide`
    reads is left out of `finishing`. Without `payloads`, they are read only if `tx.payload` asks.
    """
    decider = _Decider(decide, jobs, records)
    decider.payloads, decider.lines = payloads, set(peeks)
    if skip_locked or not wait:
        decider.may_be_absent = set(decider.jobs) if skip_locked else set()
    pauses = iter(_LOCK_RETRIES)
    while True:
        decider.peek(store)
        if finishing and decider.jobs:
            unread = [ending for ending in finishing.endings if ending.id not in decider.jobs]
            finishing = replace(finishing, endings=unread)
        try:
            result, tx = store.transact(
                decider,
                jobs=decider.jobs,
                records=decider.records,
                skip_locked=skip_locked or not wait,
                finishing=finishing,
                payloads=decider.payloads,
            )
        except PayloadNotRead:
            decider.payloads = True
            continue
        except _ReadMore:
            continue
        except _MaybeLocked as missing:
            locked = store.get(missing.ids, payloads=False)
            assert decider.may_be_absent is not None
            decider.may_be_absent |= missing.ids - locked.keys()
            if locked:
                if (pause := next(pauses, None)) is None:
                    raise RecordLocked(f"another transaction holds job {min(locked)}") from None
                time.sleep(pause)
            continue
        for notification in tx.notifications:
            store.publish(JOBS_CHANNEL, notification)
        for channel, message in tx.messages.items():
            store.publish(channel, message)
        return result, tx


def dry_run(
    store: Store,
    decide: Callable[[JobTransaction], T],
    jobs: Iterable[JobRow],
    records: dict[str, bytes],
) -> T:
    """Return what `decide` would return, starting from rows and records that were already read.

    It takes no lock and writes nothing, so what it reads may be from different moments.
    It reads no payload.
    """
    rows, records, now = {row.id: row for row in jobs}, dict(records), store.now()
    decider = _Decider(decide, rows, records)
    while True:
        known_jobs, known_records = decider.jobs, decider.records
        copies = {job_id: replace(row) for job_id, row in rows.items()}
        try:
            return decider(Transaction(now, copies, dict(records)))[0]
        except _ReadMore:
            decider.peek(store)
            rows |= store.get(decider.jobs - known_jobs, payloads=False)
            records |= store.read(decider.records - known_records)


def commit_in_user_transaction(
    store: Store,
    connection: object,
    decide: Callable[[JobTransaction], T],
    jobs: Iterable[str] = (),
    records: Iterable[str] = (),
) -> T:
    """Apply `decide` on the user's connection. It takes effect when the user commits."""
    decider = _Decider(decide, jobs, records, in_user_transaction=True)
    while True:
        try:
            decider.peek(store)
            result, _ = store.transact_on(
                connection, decider, jobs=decider.jobs, records=decider.records
            )
        except _ReadMore:
            continue
        store.publish(JOBS_CHANNEL, COMMIT_EXPECTED)
        return result


async def acommit_in_user_transaction(
    store: Store,
    connection: object,
    decide: Callable[[JobTransaction], T],
    jobs: Iterable[str] = (),
    records: Iterable[str] = (),
) -> T:
    decider = _Decider(decide, jobs, records, in_user_transaction=True)
    while True:
        try:
            decider.peek(store)  # seldom any: only a signal to a job that a limit blocks
            result, _ = await store.atransact_on(
                connection, decider, jobs=decider.jobs, records=decider.records
            )
        except _ReadMore:
            continue
        store.publish(JOBS_CHANNEL, COMMIT_EXPECTED)
        return result

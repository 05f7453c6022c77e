"""One atomic change to jobs and records, which finds out for itself what it has to read."""

import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import msgspec
from msgspec.structs import replace

from tarry._core.unknown_fields import encode_over
from tarry._jobs.notes import Notes
from tarry._stores.contract import (
    FORMAT,
    JOBS_CHANNEL,
    JobRow,
    RecordLocked,
    State,
    Store,
    Transaction,
)

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)

# Hints on the jobs channel. Any other hint is the name of a queue with a ready job.
LOOK = ""
COMMIT_DUE = "\x01"  # a caller's transaction holds jobs, so poll often for a moment
INTERRUPT = "\x02"

# Workers hold a job for milliseconds. A lock that outlasts these waits belongs to a caller.
_LOCK_RETRIES = (0.002, 0.005, 0.01, 0.03, 0.1)


class Entry:
    """A stored job with its notes unpacked."""

    __slots__ = ("notes", "row")

    def __init__(self, row: JobRow, notes: Notes | None = None) -> None:
        self.row = row
        self.notes = Notes.load(row.notes) if notes is None else notes

    def held_by(self, token: str) -> bool:
        return self.row.state is State.RUNNING and self.row.token == token

    @property
    def needs_newer_release(self) -> bool:
        """Whether this release must leave the job alone, because it lacks one of its features."""
        return self.row.min_format > FORMAT


class Change:
    """A view of a transaction. Asking for what it has not read makes it start again with that."""

    def __init__(self, tx: Transaction, jobs: set[str], records: set[str], staged: bool) -> None:
        self.tx = tx
        self.staged = staged  # inside a caller's transaction
        self.now = tx.now
        self.hints: set[str] = set()
        self.timers: dict[str, float] = {}
        self.missed_jobs: set[str] = set()
        self.missed_records: set[str] = set()
        self._asked_jobs, self._asked_records = jobs, records
        self._entries: dict[str, Entry] = {}
        self._changed: dict[str, Entry] = {}
        self._loaded: dict[str, msgspec.Struct | None] = {}
        self._stored: dict[str, float | None] = {}

    def job(self, job_id: str) -> Entry | None:
        if job_id not in self.tx.jobs:
            if job_id not in self._asked_jobs:
                self.missed_jobs.add(job_id)
            return None
        if job_id not in self._entries:
            self._entries[job_id] = Entry(self.tx.jobs[job_id])
        return self._entries[job_id]

    def add(self, job: Entry) -> None:
        self.tx.add(job.row)
        self._entries[job.row.id] = job
        self.save(job)

    def save(self, job: Entry) -> None:
        self._changed[job.row.id] = job

    def remove(self, job: Entry) -> None:
        self._changed.pop(job.row.id, None)
        self.tx.remove(job.row)

    def record(self, key: str) -> bytes | None:
        if key not in self._asked_records and key not in self.tx.records:
            self.missed_records.add(key)
        return self.tx.records.get(key)

    def load(self, key: str, kind: type[S]) -> S | None:
        """A record as a struct, decoded once however many jobs in this change share it."""
        if key not in self._loaded:
            data = self.record(key)
            self._loaded[key] = None if data is None else msgspec.json.decode(data, type=kind)
        value = self._loaded[key]
        assert value is None or isinstance(value, kind)
        return value

    def store(self, key: str, value: msgspec.Struct | None, expires: float | None = None) -> None:
        """Write a struct as it is when the change ends, or with None delete the record."""
        self._loaded[key], self._stored[key] = value, expires

    def flush(self) -> None:
        for key, expires in self._stored.items():
            if (value := self._loaded[key]) is None:
                self.tx.delete(key)
            else:
                self.tx.put(key, encode_over(self.tx.records.get(key), value), expires)
        for job in self._changed.values():
            row = job.row
            job.notes.write_to(row)
            self.tx.save(row)
            if row.state is State.READY:
                self.hints.add(row.queue)
            elif row.state is State.SCHEDULED:
                self.hints.add(LOOK)
        if self.tx.wakes:
            self.hints.add(LOOK)


class _ReadMore(Exception):
    pass


class _MaybeLocked(Exception):
    """Jobs that the decision needs were not returned. They may be locked, or may not exist."""

    def __init__(self, ids: set[str]) -> None:
        self.ids = ids


class _Plan(Generic[T]):
    def __init__(
        self,
        decide: Callable[[Change], T],
        jobs: Iterable[str],
        records: Iterable[str],
        staged: bool,
    ) -> None:
        self._decide, self._staged = decide, staged
        self.jobs, self.records = set(jobs), set(records)
        # Set where locked jobs are skipped: the jobs that the decision may take to be absent.
        self.may_be_absent: set[str] | None = None

    def __call__(self, tx: Transaction) -> tuple[T, Change]:
        if self.may_be_absent is not None and (
            ids := self.jobs - tx.jobs.keys() - self.may_be_absent
        ):
            raise _MaybeLocked(ids)
        change = Change(tx, self.jobs, self.records, self._staged)
        try:
            result = self._decide(change)
        finally:
            # Whatever it decided or raised may rest on something that only seemed absent.
            if change.missed_jobs or change.missed_records:
                self.jobs = self.jobs | change.missed_jobs
                self.records = self.records | change.missed_records
                raise _ReadMore
        change.flush()
        return result, change


def commit(
    store: Store,
    decide: Callable[[Change], T],
    jobs: Iterable[str] = (),
    records: Iterable[str] = (),
    skip_locked: bool = False,
    wait: bool = True,
) -> tuple[T, Change]:
    """Apply `decide`. Naming its jobs and records in advance saves round trips.

    With `wait=False`, anything that stays locked raises `RecordLocked`. `skip_locked` does the
    same, except that a locked job among `jobs` looks absent.
    """
    plan = _Plan(decide, jobs, records, staged=False)
    if skip_locked or not wait:
        plan.may_be_absent = set(plan.jobs) if skip_locked else set()
    pauses = iter(_LOCK_RETRIES)
    while True:
        try:
            result, change = store.transact(
                plan, jobs=plan.jobs, records=plan.records, skip_locked=skip_locked or not wait
            )
        except _ReadMore:
            continue
        except _MaybeLocked as missing:
            locked = store.get(missing.ids)
            assert plan.may_be_absent is not None
            plan.may_be_absent |= missing.ids - locked.keys()
            if locked:
                if (pause := next(pauses, None)) is None:
                    raise RecordLocked(f"another transaction holds job {min(locked)}") from None
                time.sleep(pause)
            continue
        for hint in change.hints:
            store.publish(JOBS_CHANNEL, hint)
        return result, change


def dry_run(
    store: Store, decide: Callable[[Change], T], jobs: Iterable[JobRow], records: dict[str, bytes]
) -> T:
    """What `decide` would return, starting from rows and records that were already read.

    It takes no lock and writes nothing, so what it reads may be from different moments.
    """
    rows, records, now = {row.id: row for row in jobs}, dict(records), store.now()
    plan = _Plan(decide, rows, records, staged=False)
    while True:
        known_jobs, known_records = plan.jobs, plan.records
        try:
            return plan(Transaction(now, {i: replace(r) for i, r in rows.items()}, {**records}))[0]
        except _ReadMore:
            rows |= store.get(plan.jobs - known_jobs)
            records |= store.read(plan.records - known_records)


def stage(
    store: Store,
    connection: object,
    decide: Callable[[Change], T],
    jobs: Iterable[str] = (),
    records: Iterable[str] = (),
) -> T:
    """Apply `decide` inside the caller's transaction."""
    plan = _Plan(decide, jobs, records, staged=True)
    while True:
        try:
            result, _ = store.transact_on(connection, plan, jobs=plan.jobs, records=plan.records)
        except _ReadMore:
            continue
        store.publish(JOBS_CHANNEL, COMMIT_DUE)
        return result


async def astage(
    store: Store,
    connection: object,
    decide: Callable[[Change], T],
    jobs: Iterable[str] = (),
    records: Iterable[str] = (),
) -> T:
    plan = _Plan(decide, jobs, records, staged=True)
    while True:
        try:
            result, _ = await store.atransact_on(
                connection, plan, jobs=plan.jobs, records=plan.records
            )
        except _ReadMore:
            continue
        store.publish(JOBS_CHANNEL, COMMIT_DUE)
        return result

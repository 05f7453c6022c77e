"""One atomic change to jobs and records."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from tarry._core.unknown_fields import encode_over
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.lines import Peek
from tarry._stores.contract import FORMAT, Claimed, JobRow, Line, State, Transaction

S = TypeVar("S", bound=msgspec.Struct)

# Notifications on the jobs channel. Any other message is the name of a queue with a ready job.
POLL_NOW = ""
COMMIT_EXPECTED = "\x01"  # a user's transaction holds new jobs, so poll often for a moment
INTERRUPT = "\x02"


# Each may change where a job with `JobMetadata.keyed` waits, whatever else has changed the job.
# They are not hooks of a feature, because a transaction in the user's connection has no engine.
PLACEMENT_RULES: list[Callable[["JobTransaction", "LoadedJob"], None]] = []


class PayloadNotRead(Exception):
    """The transaction has to run again, with the payloads of its jobs."""


class LoadedJob:
    """A stored job with its metadata decoded."""

    __slots__ = ("metadata", "row")

    def __init__(self, row: JobRow, metadata: JobMetadata | None = None) -> None:
        self.row = row
        self.metadata = metadata or JobMetadata.load(row.metadata)

    @staticmethod
    def unread(job: Claimed, token: str, metadata: JobMetadata, state: State) -> "LoadedJob":
        """The job as its worker knows it from the claim, without its priority, owner and times."""
        row = JobRow(
            job.id, job.task, job.queue, 0, None, 0, job.payload, state, 0, job.metadata,
            attempt=job.attempt, token=token,
        )  # fmt: skip
        return LoadedJob(row, metadata)

    def held_by(self, token: str) -> bool:
        """Whether the claim with this fencing token still owns the job."""
        return self.row.state is State.RUNNING and self.row.token == token

    @property
    def needs_newer_release(self) -> bool:
        """Whether this release must leave the job alone, because it lacks one of its features."""
        return self.row.min_format > FORMAT


class JobTransaction:
    """A transaction over jobs and records.

    If your function reads a job or a record that was not loaded, it gets None, its writes are
    discarded, and it runs again with that one loaded. So it must have no side effects.
    """

    def __init__(
        self, raw: Transaction, jobs: set[str], records: set[str], in_user_transaction: bool
    ) -> None:
        self.raw = raw
        self.in_user_transaction = in_user_transaction
        self.has_payloads = True
        self.known_payloads: dict[str, bytes] = {}  # by id, from the claims of running jobs
        self.now = raw.now
        self.put, self.delete, self.unblock = raw.put, raw.delete, raw.unblock
        self.notifications: set[str] = set()  # published after the commit
        self.messages: dict[str, str] = {}  # the same, for other channels, by channel
        self.timers: dict[str, float] = {}  # the keys of new timers, and the time until each
        self.unreported: list[tuple[JobRow, Failure]] = []  # errors to report after the commit
        self.peeks: dict[Line, Peek] = {}
        self.new_records: set[str] = set()
        self.missed_lines: set[Line] = set()
        self.missed_jobs: set[str] = set()
        self.missed_records: set[str] = set()
        self._asked_jobs, self._asked_records = jobs, records
        self._jobs: dict[str, LoadedJob] = {}
        self._changed: dict[str, LoadedJob] = {}
        self._structs: dict[str, msgspec.Struct | None] = {}
        self._expiries: dict[str, float | None] = {}  # of the structs to write
        self._unsettled: dict[str, Callable[[], None]] = {}

    def job(self, job_id: str) -> LoadedJob | None:
        if job_id not in self.raw.jobs:
            if job_id not in self._asked_jobs:
                self.missed_jobs.add(job_id)
            return None
        if job_id not in self._jobs:
            self._jobs[job_id] = LoadedJob(self.raw.jobs[job_id])
        return self._jobs[job_id]

    def payload(self, job: LoadedJob) -> bytes:
        """The job's payload, for a hook that may run in a transaction with `payloads=False`."""
        found = job.row.payload or self.known_payloads.get(job.row.id, b"")
        if not (found or self.has_payloads):
            raise PayloadNotRead
        return found

    def job_if_read(self, job_id: str) -> LoadedJob | None:
        """`job`, but it never makes the function run again."""
        return self.job(job_id) if job_id in self.raw.jobs else None

    def asked_for(self, job_id: str) -> bool:
        return job_id in self._asked_jobs

    def made_ready(self) -> list[LoadedJob]:
        """The ready jobs among those that have been saved."""
        return [job for job in self._changed.values() if job.row.state is State.READY]

    def add(self, job: LoadedJob) -> None:
        self.raw.add(job.row)
        self._jobs[job.row.id] = job
        self.save(job)

    def add_row(self, row: JobRow) -> None:
        """`add` for a job that no hook has to see. Its metadata is stored as it is."""
        self.raw.add(row)
        self._notify(row)

    def save(self, job: LoadedJob) -> None:
        """Store the job as it is when the transaction ends. An unread job is read first."""
        if job.row.id not in self.raw.jobs and job.row.id not in self._asked_jobs:
            self.missed_jobs.add(job.row.id)
        self._changed[job.row.id] = job

    def remove(self, job: LoadedJob) -> None:
        self._changed.pop(job.row.id, None)
        self.raw.remove(job.row)

    def record(self, key: str) -> bytes | None:
        if key not in self._asked_records and key not in self.raw.records:
            self.missed_records.add(key)
        return self.raw.records.get(key)

    def add_record(self, key: str, value: bytes) -> None:
        """Store a record that cannot exist yet, because its key holds the id of a new job."""
        self.new_records.add(key)
        self.put(key, value)

    def peek(self, line: Line) -> Peek:
        """How a line looked just before this transaction. It is loaded like a record."""
        if line not in self.peeks:
            self.missed_lines.add(line)
        return self.peeks.get(line) or Peek()

    def place(self) -> None:
        """Apply `PLACEMENT_RULES` to the changed jobs. It may read more."""
        for job in [job for job in self._changed.values() if job.metadata.keyed]:
            for rule in PLACEMENT_RULES:
                rule(self, job)

    @property
    def has_missed(self) -> bool:
        return bool(self.missed_jobs or self.missed_records or self.missed_lines)

    def has_read(self, key: str) -> bool:
        return key in self._asked_records

    def load_record(self, key: str, kind: type[S]) -> S | None:
        """Return a record as a struct. Every call in this transaction gets the same object."""
        if key not in self._structs:
            data = self.record(key)
            self._structs[key] = None if data is None else msgspec.json.decode(data, type=kind)
        value = self._structs[key]
        assert value is None or isinstance(value, kind)
        return value

    def save_record(
        self, key: str, value: msgspec.Struct | None, expires: float | None = None
    ) -> None:
        """Store a struct as it is when the transaction ends. None deletes the record."""
        self._structs[key], self._expiries[key] = value, expires

    def settle_later(self, key: str, work: Callable[[], None]) -> None:
        """Do the work on a record once, however many jobs change it. It must not read more."""
        self._unsettled[key] = work

    def settle(self) -> None:
        unsettled, self._unsettled = self._unsettled, {}
        for work in unsettled.values():
            work()

    def flush(self) -> None:
        """Pass the saved jobs and structs to the store's transaction."""
        self.settle()
        for key, expires in self._expiries.items():
            if (value := self._structs[key]) is None:
                self.delete(key)
            else:
                self.put(key, encode_over(self.raw.records.get(key), value), expires)
        for job in self._changed.values():
            row = job.row
            job.metadata.write_to(row)
            self.raw.save(row)
            self._notify(row)
        if self.raw.unblocks:
            self.notifications.add(POLL_NOW)

    def _notify(self, row: JobRow) -> None:
        if row.state is State.READY:
            self.notifications.add(row.queue)
        elif row.state is State.SCHEDULED:
            self.notifications.add(POLL_NOW)

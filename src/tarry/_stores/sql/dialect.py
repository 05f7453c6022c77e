"""The few statements that differ between servers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from tarry._stores.contract import (
    Checkpoint,
    Claimed,
    ClaimRequest,
    Ending,
    JobRow,
    NewJob,
    State,
    Success,
)
from tarry._stores.sql.schema import SchemaVersion
from tarry._stores.sql.statements import Program, Rows, Statement, key_batches, unions

T = TypeVar("T")

# The stored columns. They are also the first fields of JobRow, in the same order.
JOB_COLUMNS = (
    "id", "task", "queue", "priority", "owner", "enqueued_at", "payload", "state", "due", "notes",
    "watched", "gate", "attempt", "token", "started_at", "finished_at", "result",
)  # fmt: skip
COLUMNS = ", ".join(JOB_COLUMNS)
WITHOUT_PAYLOAD = COLUMNS.replace("payload", "NULL")
# A column keeps the name that it was released with.
_FIELD_OF = {"notes": "metadata", "watched": "needs_hooks", "gate": "wait_queue"}


def getter(*columns: str) -> Callable[[Any], Any]:
    """Return a function that reads the values of these columns from a job."""
    return attrgetter(*(_FIELD_OF.get(column, column) for column in columns))


job_values = getter(*JOB_COLUMNS)
ACTIVE = (State.READY, State.RUNNING)
MUTABLE = (
    "state", "due", "notes", "watched", "gate", "attempt", "token", "started_at", "finished_at",
    "result",
)  # fmt: skip
# An absent job or record is locked by inserting a placeholder, which has this state or expiry.
NO_STATE = ""
NO_EXPIRY = -1.0
# With `skip_locked`, a transaction waits this many seconds for a record that another one holds.
BRIEF_WAIT = 0.2

_UPDATE = f"UPDATE {{jobs}} SET {' = ?, '.join(MUTABLE)} = ? WHERE id = ?"
_changes = getter(*MUTABLE, "id")
_INSERT = f"INSERT INTO {{jobs}} ({COLUMNS}) VALUES ({', '.join('?' * len(JOB_COLUMNS))})"

# Changes to the job counts in the table {tallies}, by state, queue and task.
CountDeltas = Counter[tuple[str, str, str]]
# The negated priority and the `due` of a first job, by stored queue name.
Heads = dict[str, tuple[int, float]]


def job_row(row: Sequence[Any]) -> JobRow:
    job = JobRow(*row)
    job.state, job.needs_hooks = State(job.state), bool(job.needs_hooks)
    job.payload = job.payload or b""  # NULL if it was not read
    return job


class Dialect(ABC):
    name: str
    quote = '"'
    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"
    handle = "seq"  # the column by which a job is found fastest
    by_priority, has_priority = "priority DESC", "priority = ?"
    rest_due = wait_queue_due = "due"  # `due`, as the indexes `timed` and `gated` name it
    by_expiry = "{records}"  # the records table, when it is read in order of expiry
    locks_rows = False  # if False, a transaction locks the whole database
    locks_gaps = False  # a search for an absent row would block inserts of nearby keys
    separators: tuple[str, ...] = ()  # empty records that `purge` keeps in place and `scan` hides

    def in_state(self, state: State) -> str:
        """The condition for a state, written so that the planner sees its partial indexes."""
        resting = "" if state in ACTIVE else " AND state NOT IN ('ready', 'running')"
        return f"state = '{state}'{resting}"

    def timed(self, state: State) -> str:
        """The table and the condition for reading a state outside ACTIVE in order of `rest_due`."""
        return f"{{jobs}}{self.using('timed')} WHERE {self.in_state(state)}"

    def using(self, index: str) -> str:
        """Text after the jobs table's name that makes the planner use one of its indexes."""
        return ""

    def by_key(self, table: str) -> str:
        """A table in a statement that finds rows by their key, and must lock no others."""
        return f"{{{table}}}"

    @property
    def by_id(self) -> str:
        """The jobs table, in a statement that finds jobs by id and also names their state."""
        return f"{{jobs}}{self.using('id')}"

    def ordered_id(self, index: str) -> str:
        """The id, written as one of the indexes orders it."""
        return "id"

    def unexpired(self) -> Program[tuple[str, list[Any]]]:
        """The condition for a record that has not expired, and its parameters."""
        return "(expires IS NULL OR expires > ?)", [(yield from self.now())]

    def migrating(self, program: Program[T]) -> Program[T]:
        """Run `program` while no other process migrates."""
        return program

    def insert_fresh(self, jobs: Sequence[NewJob]) -> Program[None]:
        """`insert`, but it may fail on an id that is already stored if that makes it faster."""
        return self.insert(jobs)

    def insert_again(self, jobs: Sequence[NewJob]) -> Program[None]:
        """`insert`, after an attempt that failed."""
        return self.insert(jobs)

    def finish_unlocked(self, successes: Sequence[Success]) -> Program[list[str]]:
        """`finish`, after it raised `RecordLocked`. It skips the jobs that others hold."""
        return self.finish(successes)

    def end_jobs(self, endings: Sequence[Ending]) -> Program[set[str]]:
        """Apply the endings that hold, and return their ids."""
        if not endings:
            return set()
        by_token: dict[str, list[str]] = {}
        for ending in endings:
            by_token.setdefault(ending.token, []).append(ending.id)
        found = []
        for token, ids in by_token.items():
            among, params = self.among("id", sorted(ids))
            text = (
                f"SELECT id, notes, queue, task FROM {self.by_id} WHERE {among} "
                f"AND token = ? AND state = 'running'{self.skip_locked}"
            )
            found.append((token, (yield Statement(text, (*params, token), wait=False))))
        now = yield from self.now()
        running = {(row[0], token): row for token, rows in found for row in rows}
        alike: dict[tuple[bytes, float, bytes | None], list[str]] = {}
        deltas = CountDeltas()
        for ending in endings:
            if (row := running.get((ending.id, ending.token))) and row[1] == ending.expected:
                alike.setdefault((ending.result, ending.keep, ending.metadata), []).append(row[0])
                deltas[State.SUCCEEDED, row[2], row[3]] += 1
        for (result, keep, metadata), ids in alike.items():
            among, params = self.among("id", ids)
            yield Statement(
                f"UPDATE {self.by_id} SET state = 'succeeded', result = ?, finished_at = ?, "
                f"due = ?, notes = COALESCE(?, notes) WHERE {among}",
                (result, now, now + keep, metadata, *params),
                wait=False,
            )
        yield from self.update_counts(deltas)
        return {id for ids in alike.values() for id in ids}

    def lock_waiters(self, columns: str, counts: Mapping[str, int]) -> Program[Rows]:
        """Lock the first jobs of wait queues, and give their columns. Skip jobs that are locked."""
        found = []
        for place, params in enumerate(sorted(counts.items()), 1):
            text = self._first_waiters(columns, "?", "?")
            found.append((yield Statement(text, params, wait=place == len(counts))))
        return [row for rows in found for row in rows]

    def _first_waiters(self, columns: str, wait_queue: str, count: str) -> str:
        return (
            f"SELECT {columns} FROM {{jobs}}{self.using('gated')} WHERE gate = {wait_queue} "
            f"ORDER BY {self.by_priority}, {self.wait_queue_due}, seq "
            f"LIMIT {count}{self.skip_locked}"
        )

    def newest_in_groups(
        self, groups: Sequence[tuple[State, str, str]], limit: int, before: str | None
    ) -> Program[list[str]]:
        """Ids that include the highest `limit` in some groups of {tallies}. Needs a group."""
        bound, ids = ([] if before is None else [before]), []
        selects = [
            Statement(
                f"SELECT id FROM (SELECT id FROM {{jobs}}{self.using('listed')} "
                f"WHERE {self.in_state(state)} AND queue = ? AND task = ?"
                f"{' AND id < ?' * len(bound)} ORDER BY id DESC LIMIT ?) AS newest",
                (queue, task, *bound, limit),
            )
            for state, queue, task in groups
        ]
        for union in unions(selects):
            ids.append((yield union._replace(sql=f"{union.sql} ORDER BY id DESC LIMIT {limit:d}")))
        return [row[0] for rows in ids for row in rows]

    def reserve_jobs(self, ids: Sequence[str]) -> Program[None]:
        """Insert a placeholder for each of the sorted ids that is absent, where rows are locked."""
        yield from ()

    def add_jobs(self, jobs: Sequence[JobRow]) -> Program[None]:
        yield Statement(_INSERT, [job_values(job) for job in jobs], many=True)

    def save_jobs(self, jobs: Sequence[JobRow], payloads: dict[str, bytes]) -> Program[None]:
        """Store the mutable columns of locked jobs, and the payloads that changed."""
        yield Statement(_UPDATE, [_changes(job) for job in jobs], many=True, wait=False)
        if payloads:
            rows = [(payload, id) for id, payload in payloads.items()]
            text = "UPDATE {jobs} SET payload = ? WHERE id = ?"
            yield Statement(text, rows, many=True, wait=False)

    def delete(self, table: str, column: str, keys: Sequence[Any]) -> Program[None]:
        for batch, more in key_batches(keys):
            among, params = self.among(column, batch)
            yield Statement(f"DELETE FROM {{{table}}} WHERE {among}", params, wait=more)

    def wait_briefly_for(self, keys: Sequence[str]) -> Program[None]:
        """Make this transaction fail with `RecordLocked` if it has to wait long for the records."""
        yield from ()

    def version(self) -> Program[SchemaVersion]:
        if not (yield self.find_schema_table()):
            return SchemaVersion(0, 0)
        rows = yield Statement("SELECT version FROM {schema}")
        numbers = [0, *(row[0] for row in rows)]
        return SchemaVersion(max(numbers), max(map(abs, numbers)))

    @abstractmethod
    def among(self, column: str, values: Collection[Any]) -> tuple[str, list[Any]]:
        """The condition that `column` is one of `values`, and its parameters. Needs a value."""

    @abstractmethod
    def now(self) -> Program[float]: ...

    @abstractmethod
    def find_schema_table(self) -> Statement:
        """A query that gives a row if {schema} exists."""

    @abstractmethod
    def insert(self, jobs: Sequence[NewJob]) -> Program[None]: ...

    @abstractmethod
    def heads(self) -> Program[tuple[float, Heads]]:
        """The time, and the first ready job of each stored queue."""

    @abstractmethod
    def claim(self, requests: Sequence[ClaimRequest], token: str) -> Program[list[Claimed]]:
        """`Store.claim_many`, for at least one request."""

    @abstractmethod
    def finish(self, successes: Sequence[Success]) -> Program[list[str]]: ...

    @abstractmethod
    def checkpoint(self, checkpoints: Sequence[Checkpoint]) -> Program[set[str]]: ...

    @abstractmethod
    def lock_records(self, keys: Sequence[str], wait: bool) -> Program[Rows]:
        """Lock sorted keys, absent ones too. Give (key, value, expiry); see `Statement.wait`."""

    @abstractmethod
    def put_records(self, records: Sequence[tuple[str, bytes, float | None]]) -> Program[None]: ...

    @abstractmethod
    def add_to_counts(self, changes: Sequence[tuple[str, str, str, int]]) -> Program[None]: ...

    @abstractmethod
    def merge_counts(self) -> Program[None]:
        """Merge the rows of each group, and keep other purges out until the commit."""

    def update_counts(self, changes: CountDeltas) -> Program[None]:
        rows = [(str(s), q, t, n) for (s, q, t), n in changes.items() if n and s not in ACTIVE]
        if rows:
            yield from self.add_to_counts(rows)

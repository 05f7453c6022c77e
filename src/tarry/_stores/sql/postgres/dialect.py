"""PostgreSQL's statements. Batches are sent as arrays, so each statement has one text and plan.

The statistics of a queue's table are always out of date. So each statement is written so that the
planner has only one way to run it, with the settings in `session.py`.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from tarry._stores.common.metadata_edits import edit_of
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
from tarry._stores.sql.dialect import (
    BRIEF_WAIT,
    COLUMNS,
    JOB_COLUMNS,
    MUTABLE,
    NO_EXPIRY,
    NO_STATE,
    Dialect,
    Heads,
    getter,
)
from tarry._stores.sql.postgres import queues
from tarry._stores.sql.server.batches import split
from tarry._stores.sql.statements import Program, Rows, Statement, in_turn

T = TypeVar("T")

_TYPES = {
    "text": "id task queue owner state gate token name",
    "float8": "enqueued_at due started_at finished_at delay at keep expires",
    "int8": "priority attempt n kept",
    "bytea": "payload notes result value expected metadata digest tail",
    "bool": "watched",
}
_TYPE_OF = {column: kind for kind, columns in _TYPES.items() for column in columns.split()}
# A statement is kept small, so that a busy server still answers it well within the timeout.
_BYTES_AT_ONCE = 8 << 20
_ROW_BYTES = 1000  # the bytes that are counted for each row, besides its data
_NOW = queues.NOW


def _unnest(*columns: str) -> str:
    arrays = ", ".join(f"?::{_TYPE_OF[column]}[]" for column in columns)
    return f"unnest({arrays}) AS u({', '.join(columns)})"


def _arrays(items: Sequence[object], columns: Sequence[str]) -> list[list[Any]]:
    return [list(map(getter(column), items)) for column in columns]


def _columns(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


_NEW = ("id", "task", "queue", "priority", "payload", "owner", "notes", "delay", "at")
_INTO = (
    "INSERT INTO {jobs} (id, task, queue, priority, payload, owner, notes, enqueued_at, due, state)"
)
_INSERT_ONE = (
    f"{_INTO} VALUES (?, ?, ?, ?, ?, ?, ?, {_NOW}, {_NOW}, 'ready') ON CONFLICT (id) DO NOTHING"
)
_READY = ("id", "task", "queue", "priority", "payload", "owner", "notes")
_INSERT_READY = (
    f"{_INTO} SELECT *, (SELECT {_NOW}), (SELECT {_NOW}), 'ready' FROM {_unnest(*_READY)}"
)
_INSERT = f"""
WITH added AS (
    {_INTO} SELECT id, task, queue, priority, payload, owner, notes, now,
        GREATEST(now, COALESCE(at, now + delay)),
        CASE WHEN COALESCE(at, now + delay) > now THEN 'scheduled' ELSE 'ready' END
    FROM (SELECT *, (SELECT {_NOW}) AS now FROM {_unnest(*_NEW)}) AS new
    ON CONFLICT (id) DO NOTHING RETURNING state, queue, task
)
INSERT INTO {{tallies}} (state, queue, task, n)
SELECT 'scheduled', queue, task, COUNT(*) FROM added WHERE state = 'scheduled' GROUP BY queue, task
"""
_NEWEST_IN_GROUPS = f"""
SELECT newest.id FROM {_unnest("state", "queue", "task")}, LATERAL (
    SELECT id FROM {{jobs}}
    WHERE state = u.state AND state NOT IN ('ready', 'running') AND queue = u.queue
        AND task = u.task /* bound */
    ORDER BY id COLLATE "POSIX" DESC LIMIT ?
) AS newest ORDER BY id DESC LIMIT ?
"""
# This makes the planner look up each id, even if it believes that the table is small.
_SAME_ID = "j.id = ANY(ARRAY[u.id])"


def _finish(result: str, keep: str, which: str, more: str = "") -> str:
    # The || hides the index of running jobs, which always looks empty to the planner.
    return f"""
WITH done AS (
    UPDATE {{jobs}} AS j SET state = 'succeeded', result = {result},
        finished_at = (SELECT {_NOW}), due = (SELECT {_NOW}) + {keep}{more}
    {which} AND j.state || '' = 'running' RETURNING j.id, j.queue, j.task
), tallied AS (
    INSERT INTO {{tallies}} (state, queue, task, n)
    SELECT 'succeeded', queue, task, COUNT(*) FROM done GROUP BY queue, task
)
SELECT id FROM done WHERE (SELECT COUNT(*) FROM done) < ? UNION ALL
SELECT NULL WHERE (SELECT COUNT(*) FROM done) = 0
"""


_ALIKE = "WHERE j.id = ANY(?::text[]) AND j.token = ?"
_EACH = f"WHERE {_SAME_ID} AND j.token = u.token"
_FINISH_ALIKE = _finish("?", "?::float8", f"{_ALIKE} AND NOT j.watched")
_SUCCESS = ("id", "token", "result", "keep")
_FINISH_EACH = _finish("u.result", "u.keep", f"FROM {_unnest(*_SUCCESS)} {_EACH} AND NOT j.watched")
_END_ALIKE = _finish(
    "?", "?::float8", f"{_ALIKE} AND j.notes = ?", ", notes = COALESCE(?, j.notes)"
)
_END_EACH = _finish(
    "u.result",
    "u.keep",
    f"FROM {_unnest(*Ending.__struct_fields__)} {_EACH} AND j.notes = u.expected",
    ", notes = COALESCE(u.metadata, j.notes)",
)
_WAIT_BRIEFLY = Statement(
    f"SELECT set_config('lock_timeout', '{BRIEF_WAIT * 1000:.0f}', true)", wait=False
)
_SAVE = (
    f"UPDATE {{jobs}} AS j SET {', '.join(f'{column} = u.{column}' for column in MUTABLE)}, "
    "payload = COALESCE(u.payload, j.payload) "
    f"FROM {_unnest('id', *MUTABLE, 'payload')} WHERE {_SAME_ID}"
)
_ADD = f"INSERT INTO {{jobs}} ({COLUMNS}) SELECT * FROM {_unnest(*JOB_COLUMNS)}"
_PUT = (
    f"INSERT INTO {{records}} (name, value, expires) SELECT * FROM "
    f"{_unnest('name', 'value', 'expires')} "
    "ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires = excluded.expires"
)
_CHECKPOINT = f"""
WITH changed AS (
    UPDATE {{jobs}} AS j SET notes = substr(j.notes, 1, u.kept::int) || u.tail, watched = true
    FROM {_unnest("id", "token", "digest", "kept", "tail")} {_EACH}
        AND j.state || '' = 'running' AND sha256(j.notes) = u.digest
    RETURNING j.id
), put AS (
    INSERT INTO {{records}} (name, value) SELECT name, value FROM {_unnest("id", "name", "value")}
    WHERE id IN (SELECT id FROM changed)
    ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires = NULL
)
SELECT id FROM changed
"""
_MERGE_COUNTS = """
WITH old AS (
    DELETE FROM {tallies}
    WHERE (SELECT COUNT(*) > COUNT(DISTINCT (state, queue, task)) FROM {tallies})
    RETURNING state, queue, task, n
)
INSERT INTO {tallies} (state, queue, task, n)
SELECT state, queue, task, SUM(n) FROM old GROUP BY state, queue, task HAVING SUM(n) <> 0
"""


def _weigh_new(job: NewJob) -> int:
    return _ROW_BYTES + len(job.payload) + len(job.metadata)


def _parts(jobs: Sequence[JobRow]) -> Iterator[list[JobRow]]:
    def weigh(job: JobRow) -> int:
        return _ROW_BYTES + len(job.payload) + len(job.metadata) + len(job.result or b"")

    return split(jobs, weigh, _BYTES_AT_ONCE)


class PostgresDialect(Dialect):
    name = "postgres"
    handle = "id"
    locks_rows = True

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def _lock(self, purpose: str) -> Statement:
        key = zlib.crc32(f"{self._prefix} {purpose}".encode()) | 0x74617272 << 32  # "tarr"
        return Statement("SELECT 1 FROM pg_advisory_xact_lock(?::int8)", (key,), wait=False)

    def ordered_id(self, index: str) -> str:
        return 'id COLLATE "POSIX"' if index in ("listed", "owned") else "id"

    def among(self, column: str, values: Collection[Any]) -> tuple[str, list[Any]]:
        return f"{column} = ANY(?::text[])", [list(values)]

    def now(self) -> Program[float]:
        return float((yield Statement("SELECT date_part('epoch', clock_timestamp())"))[0][0])

    def unexpired(self) -> Program[tuple[str, list[Any]]]:
        yield from ()
        return f"COALESCE(expires > {_NOW}, true)", []

    def find_schema_table(self) -> Statement:
        exists = "SELECT 1 FROM pg_class WHERE relname = ? AND pg_table_is_visible(oid)"
        return Statement(exists, (f"{self._prefix}schema",))

    def migrating(self, program: Program[T]) -> Program[T]:
        yield self._lock("migrate")
        # While ALTER TABLE waits for a caller's transaction, it blocks everyone else.
        yield _WAIT_BRIEFLY
        return (yield from program)

    def wait_briefly_for(self, keys: Sequence[str]) -> Program[None]:
        yield _WAIT_BRIEFLY

    def insert(self, jobs: Sequence[NewJob]) -> Program[None]:
        if len(jobs) == 1 and (j := jobs[0]).at is None and j.delay <= 0:
            values = (j.id, j.task, j.queue, j.priority, j.payload, j.owner, j.metadata)
            yield Statement(_INSERT_ONE, values, alone=True)
            return
        for part in split(jobs, _weigh_new, _BYTES_AT_ONCE):
            yield Statement(_INSERT, _arrays(part, _NEW), alone=len(part) == len(jobs))

    def insert_fresh(self, jobs: Sequence[NewJob]) -> Program[None]:
        # ON CONFLICT costs each row a second index look-up and a second log record. Without it,
        # a large insert takes about a quarter less CPU time, client and server together.
        if len(jobs) >= 50 and all(job.at is None and job.delay <= 0 for job in jobs):
            for part in split(jobs, _weigh_new, _BYTES_AT_ONCE):
                yield Statement(_INSERT_READY, _arrays(part, _READY), alone=len(part) == len(jobs))
        else:
            yield from self.insert(jobs)

    def insert_again(self, jobs: Sequence[NewJob]) -> Program[None]:
        # Two inserts of the same ids in different orders deadlock, and the server needs a second
        # to notice. So repeated inserts run one at a time.
        if len(jobs) > 1:
            yield self._lock("insert")
        yield from self.insert(jobs)

    def heads(self) -> Program[tuple[float, Heads]]:
        rows = yield Statement(queues.HEADS, wait=False)
        now = yield from self.now()
        return now, {name: (place, due) for name, place, due in rows}

    def claim(self, requests: Sequence[ClaimRequest], token: str) -> Program[list[Claimed]]:
        return queues.claim(requests, token)

    def newest_in_groups(
        self, groups: Sequence[tuple[State, str, str]], limit: int, before: str | None
    ) -> Program[list[str]]:
        bound = [] if before is None else [before]
        text = _NEWEST_IN_GROUPS.replace("/* bound */", 'AND id COLLATE "POSIX" < ?' * len(bound))
        arrays = map(list, zip(*groups, strict=True))
        return [row[0] for row in (yield Statement(text, (*arrays, *bound, limit, limit)))]

    def finish(self, successes: Sequence[Success]) -> Program[list[str]]:
        # No SKIP LOCKED yet. A competing claim often locks a job for a moment before it sees that
        # the job is taken, and that job would be skipped.
        yield _WAIT_BRIEFLY
        return (yield from self._finish(successes, alone=True))

    def finish_unlocked(self, successes: Sequence[Success]) -> Program[list[str]]:
        ids = [success.id for success in successes]
        select = "SELECT id FROM {jobs} WHERE id = ANY(?::text[]) FOR UPDATE SKIP LOCKED"
        locked = {row[0] for row in (yield Statement(select, (ids,)))}
        ours = [success for success in successes if success.id in locked]
        missed = set((yield from self._finish(ours, alone=False)))
        return [id for id in ids if id in missed or id not in locked]

    def _finish(self, successes: Sequence[Success], alone: bool) -> Program[list[str]]:
        ids = [success.id for success in successes]
        outcomes = set(map(attrgetter("result", "keep", "token"), successes))
        if len(outcomes) == 1:
            result, keep, token = outcomes.pop()
            batches = [(_FINISH_ALIKE, [result, keep, ids, token], ids)]
        else:
            ordered = sorted(successes, key=attrgetter("id"))  # the order in which all lock
            batches = []
            for part in split(ordered, lambda s: _ROW_BYTES + len(s.result), _BYTES_AT_ONCE):
                arrays = _arrays(part, _SUCCESS)
                batches.append((_FINISH_EACH, arrays, arrays[0]))
        alone = alone and len(batches) == 1
        missed: set[str] = set()
        for text, params, asked in batches:
            # No rows means that all jobs were finished. Otherwise the rows name the finished jobs.
            if rows := (yield Statement(text, [*params, len(asked)], alone=alone)):
                missed |= set(asked).difference(row[0] for row in rows)
        return [id for id in ids if id in missed] if missed else []

    def end_jobs(self, endings: Sequence[Ending]) -> Program[set[str]]:
        def weigh(ending: Ending) -> int:
            return _ROW_BYTES + len(ending.result) + len(ending.expected)

        if not endings:
            return set()
        yield _WAIT_BRIEFLY
        kinds = set(map(attrgetter("result", "keep", "metadata", "token", "expected"), endings))
        if len(kinds) == 1:
            result, keep, metadata, token, expected = kinds.pop()
            ids = [ending.id for ending in endings]
            batches = [(_END_ALIKE, [result, keep, metadata, ids, token, expected], ids)]
        else:
            batches = []
            for part in split(sorted(endings, key=attrgetter("id")), weigh, _BYTES_AT_ONCE):
                arrays = [list(map(attrgetter(name), part)) for name in Ending.__struct_fields__]
                batches.append((_END_EACH, arrays, arrays[0]))
        ended: set[str] = set()
        for text, params, asked in batches:
            rows = yield Statement(text, [*params, len(asked)])
            ended.update([row[0] for row in rows if row[0]] if rows else asked)
        return ended

    def checkpoint(self, checkpoints: Sequence[Checkpoint]) -> Program[set[str]]:
        def weigh(checkpoint: Checkpoint) -> int:
            return _ROW_BYTES + sum(map(len, checkpoint.records.values()))

        yield _WAIT_BRIEFLY
        changed: set[str] = set()
        for part in split(sorted(checkpoints, key=attrgetter("id")), weigh, _BYTES_AT_ONCE):
            edits = [(c.id, c.token, *edit_of(c, "sha256")) for c in part]
            records = [(c.id, *record) for c in part for record in c.records.items()]
            arrays = [*_columns(edits), *(_columns(records) or [[], [], []])]
            rows = yield Statement(_CHECKPOINT, arrays, alone=len(part) == len(checkpoints))
            changed.update([row[0] for row in rows])
        return changed

    def lock_waiters(self, columns: str, counts: Mapping[str, int]) -> Program[Rows]:
        if not counts:
            return []
        first = self._first_waiters(columns, "u.name", "u.n")
        text = f"SELECT w.* FROM {_unnest('name', 'n')}, LATERAL ({first}) AS w"
        return (yield Statement(text, (list(counts), list(counts.values()))))

    def reserve_jobs(self, ids: Sequence[str]) -> Program[None]:
        yield Statement(
            f"{_INTO} SELECT id, '', '', 0, '', NULL, '', 0, 0, '{NO_STATE}' FROM {_unnest('id')} "
            "ON CONFLICT (id) DO UPDATE SET due = 0 WHERE false",
            (list(ids),),
            wait=False,
        )

    def add_jobs(self, jobs: Sequence[JobRow]) -> Program[None]:
        return in_turn(Statement(_ADD, _arrays(part, JOB_COLUMNS)) for part in _parts(jobs))

    def save_jobs(self, jobs: Sequence[JobRow], payloads: dict[str, bytes]) -> Program[None]:
        def save(part: list[JobRow]) -> Statement:
            changed = [payloads.get(job.id) for job in part]
            return Statement(_SAVE, [*_arrays(part, ("id", *MUTABLE)), changed])

        return in_turn(map(save, _parts(jobs)))

    def lock_records(self, keys: Sequence[str], wait: bool) -> Program[Rows]:
        # A conflict locks the row even though nothing is updated. Advisory locks would work for a
        # few keys, but a server can hold only some thousands of them.
        yield Statement(
            f"INSERT INTO {{records}} (name, value, expires) SELECT name, '', {NO_EXPIRY} "
            f"FROM {_unnest('name')} ON CONFLICT (name) DO UPDATE SET value = '' WHERE false",
            (list(keys),),
            wait=False,
        )
        select = "SELECT name, value, expires FROM {records} WHERE name = ANY(?::text[])"
        return (yield Statement(select, (list(keys),), wait=wait))

    def put_records(self, records: Sequence[tuple[str, bytes, float | None]]) -> Program[None]:
        return in_turn(
            Statement(_PUT, _columns(part))
            for part in split(records, lambda record: _ROW_BYTES + len(record[1]), _BYTES_AT_ONCE)
        )

    def add_to_counts(self, changes: Sequence[tuple[str, str, str, int]]) -> Program[None]:
        yield Statement(
            "INSERT INTO {tallies} (state, queue, task, n) "
            f"SELECT * FROM {_unnest('state', 'queue', 'task', 'n')}",
            _columns(changes),
            wait=False,
        )

    def merge_counts(self) -> Program[None]:
        yield self._lock("purge")
        yield Statement(_MERGE_COUNTS, wait=False)

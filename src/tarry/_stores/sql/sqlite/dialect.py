"""SQLite's statements. A write transaction holds the whole database, so no row needs a lock."""

from collections.abc import Collection, Sequence
from time import time
from typing import Any

import msgspec

from tarry._stores.common.marked_queues import claimable_names
from tarry._stores.contract import FORMAT, Checkpoint, Claimed, ClaimRequest, NewJob, State, Success
from tarry._stores.sql.dialect import CountDeltas, Dialect, Heads
from tarry._stores.sql.statements import Program, Rows, Statement

_INSERT = (
    "INSERT INTO {jobs} (id, task, queue, priority, owner, enqueued_at, payload, state, due, notes)"
    " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
)
_READY = "FROM {jobs} INDEXED BY {jobs_ready} WHERE state = 'ready'"
# One index probe for each queue, however long it is.
_HEADS = f"""
WITH RECURSIVE heads (name, place, due) AS (
    SELECT '', 0, 0 UNION ALL
    SELECT j.queue, -j.priority, j.due FROM heads JOIN {{jobs}} AS j ON j.seq = (
        SELECT seq {_READY} AND queue > heads.name ORDER BY queue, priority DESC, due LIMIT 1
    )
)
SELECT * FROM heads WHERE name > ''
"""
# A queue has one stored name for each format. SQLite merges them without sorting.
_FRONT = " UNION ALL ".join(
    [f"SELECT id, task, attempt + 1, payload, notes, seq, priority, due {_READY} AND queue = ?"]
    * FORMAT
)
_FRONT += " ORDER BY priority DESC, due, seq LIMIT ?"
_FINISH = (
    "UPDATE {jobs} INDEXED BY {jobs_id} "
    "SET state = 'succeeded', result = ?, finished_at = ?, due = ? "
    "WHERE id IN (SELECT value FROM json_each(?)) "
    "AND state = 'running' AND token = ? AND NOT watched RETURNING id, state, queue, task"
)
_CHECKPOINT = (
    "UPDATE {jobs} INDEXED BY {jobs_id} SET notes = ?, watched = 1 "
    "WHERE id = ? AND state = 'running' AND token = ? AND notes = ? RETURNING 1"
)


class SQLiteDialect(Dialect):
    name = "sqlite"
    for_update = skip_locked = ""

    def __init__(self, schema_table: str) -> None:
        self._schema_table = schema_table
        self.clock_offset = 0.0

    def clock(self) -> float:
        # SQLite has no server, so the store's clock is this host's.
        return time() + self.clock_offset

    def using(self, index: str) -> str:
        return f" INDEXED BY {{jobs_{index}}}"

    def among(self, column: str, values: Collection[Any]) -> tuple[str, list[Any]]:
        if len(values) == 1:
            return f"{column} = ?", list(values)
        return f"{column} IN (SELECT value FROM json_each(?))", [_json(list(values))]

    def now(self) -> Program[float]:
        yield from ()
        return self.clock()

    def find_schema_table(self) -> Statement:
        return Statement("SELECT 1 FROM sqlite_master WHERE name = ?", (self._schema_table,))

    def insert(self, jobs: Sequence[NewJob]) -> Program[None]:
        now = self.clock()
        ready, deltas = [], CountDeltas()
        for j in jobs:
            due = now + j.delay if j.at is None else j.at
            head = (j.id, j.task, j.queue, j.priority, j.owner, now, j.payload)
            if due <= now:
                ready.append((*head, "ready", now, j.metadata))
            elif (yield Statement(f"{_INSERT} RETURNING 1", (*head, "scheduled", due, j.metadata))):
                deltas[State.SCHEDULED, j.queue, j.task] += 1
        yield Statement(_INSERT, ready, many=True)
        if deltas:
            yield from self.update_counts(deltas)

    def heads(self) -> Program[tuple[float, Heads]]:
        rows = yield Statement(_HEADS)
        return self.clock(), {name: (place, due) for name, place, due in rows}

    def claim(self, requests: Sequence[ClaimRequest], token: str) -> Program[list[Claimed]]:
        now = self.clock()
        among, params = self.among("name", {request.unless for request in requests})
        pauses = yield Statement(
            f"SELECT name FROM {{records}} WHERE {among} AND (expires IS NULL OR expires > ?)",
            (*params, now),
        )
        paused = {key for (key,) in pauses}
        jobs: list[Claimed] = []
        seqs: list[int] = []
        for request in requests:
            if request.unless not in paused:
                queue = request.queue
                # Not UPDATE ... RETURNING, which loses the order.
                rows = yield Statement(
                    _FRONT, (*claimable_names(queue, request.max_format), request.limit)
                )
                jobs += [Claimed(row[0], row[1], row[2], row[3], row[4], queue) for row in rows]
                seqs += [row[5] for row in rows]
        if seqs:
            yield Statement(
                "UPDATE {jobs} SET state = 'running', attempt = attempt + 1, token = ?, "
                "started_at = ? WHERE seq IN (SELECT value FROM json_each(?))",
                (token, now, _json(seqs)),
            )
        return jobs

    def finish(self, successes: Sequence[Success]) -> Program[list[str]]:
        now = self.clock()
        alike: dict[tuple[str, bytes, float], list[str]] = {}
        for success in successes:
            alike.setdefault((success.token, success.result, success.keep), []).append(success.id)
        finished: list[Sequence[Any]] = []
        for (token, result, keep), ids in alike.items():
            finished += yield Statement(_FINISH, (result, now, now + keep, _json(ids), token))
        yield from self.update_counts(CountDeltas(tuple(row[1:]) for row in finished))
        if len(finished) == len(successes):
            return []
        done = {row[0] for row in finished}
        return [success.id for success in successes if success.id not in done]

    def checkpoint(self, checkpoints: Sequence[Checkpoint]) -> Program[set[str]]:
        stored = []
        for c in checkpoints:
            if (yield Statement(_CHECKPOINT, (c.metadata, c.id, c.token, c.expected))):
                stored.append(c)
        yield from self.put_records([(*item, None) for c in stored for item in c.records.items()])
        return {c.id for c in stored}

    def lock_records(self, keys: Sequence[str], wait: bool) -> Program[Rows]:
        among, params = self.among("name", keys)
        select = f"SELECT name, value, expires FROM {{records}} WHERE {among}"
        return (yield Statement(select, params))

    def put_records(self, records: Sequence[tuple[str, bytes, float | None]]) -> Program[None]:
        yield Statement(
            "INSERT INTO {records} (name, value, expires) VALUES (?, ?, ?) "
            "ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires = excluded.expires",
            records,
            many=True,
        )

    def add_to_counts(self, changes: Sequence[tuple[str, str, str, int]]) -> Program[None]:
        yield Statement(
            "INSERT INTO {tallies} (state, queue, task, n) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (state, queue, task) DO UPDATE SET n = n + excluded.n",
            changes,
            many=True,
        )

    def merge_counts(self) -> Program[None]:
        yield Statement("DELETE FROM {tallies} WHERE n = 0")


def _json(values: list[Any]) -> str:
    return msgspec.json.encode(values).decode()

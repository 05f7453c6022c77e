"""SQLite's statements. A write transaction holds the whole database, so no row needs a lock."""

from collections.abc import Collection, Sequence
from time import time
from typing import Any

import msgspec

from tarry._stores.contract import Claimed, NewJob, State, Success
from tarry._stores.sql.dialect import CountDeltas, Dialect
from tarry._stores.sql.statements import Program, Rows, Statement

_INSERT = (
    "INSERT INTO {jobs} (id, task, queue, priority, owner, enqueued_at, payload, state, due, notes)"
    " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
)
_FIRST_IN_QUEUE = (
    "FROM {jobs} INDEXED BY {jobs_ready} WHERE state = 'ready' AND queue = ? "
    "ORDER BY priority DESC, due, seq LIMIT ?"
)
_FINISH = (
    "UPDATE {jobs} INDEXED BY {jobs_id} "
    "SET state = 'succeeded', result = ?, finished_at = ?, due = ? "
    "WHERE id IN (SELECT value FROM json_each(?)) "
    "AND state = 'running' AND token = ? AND NOT watched RETURNING id, state, queue, task"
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

    def claim(
        self, queue: str, limit: int, token: str, unless: str, others: Sequence[str]
    ) -> Program[list[Claimed] | None]:
        now = self.clock()
        among, params = self.among("queue", others)
        ((paused, others_ready),) = yield Statement(
            "SELECT EXISTS (SELECT 1 FROM {records} "
            "WHERE name = ? AND (expires IS NULL OR expires > ?)), "
            "EXISTS (SELECT 1 FROM {jobs} INDEXED BY {jobs_ready} "
            f"WHERE state = 'ready' AND {among})",
            (unless, now, *params),
        )
        if paused:
            return []
        if others_ready:
            return None
        # Not UPDATE ... RETURNING, which loses the order.
        rows = yield Statement(
            f"SELECT id, task, attempt + 1, payload, notes {_FIRST_IN_QUEUE}", (queue, limit)
        )
        if rows:
            yield Statement(
                "UPDATE {jobs} SET state = 'running', attempt = attempt + 1, token = ?, "
                f"started_at = ? WHERE seq IN (SELECT seq {_FIRST_IN_QUEUE})",
                (token, now, queue, limit),
            )
        return [Claimed(*row) for row in rows]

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

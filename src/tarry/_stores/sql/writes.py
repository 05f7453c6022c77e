"""The writing operations that all SQL stores share. Each runs inside one transaction."""

from collections.abc import Collection
from operator import attrgetter
from typing import TypeVar

from msgspec.structs import astuple

from tarry._stores.contract import FINAL, Decide, JobRow, Purged, State, Transaction
from tarry._stores.sql import reads
from tarry._stores.sql.dialect import COLUMNS, Dialect, Tally, job_row
from tarry._stores.sql.statements import Program, Rows, Statement

T = TypeVar("T")

_MUTABLE = (
    "state", "due", "notes", "watched", "gate", "attempt", "token", "started_at", "finished_at",
    "result",
)  # fmt: skip
_UPDATE = f"UPDATE {{jobs}} SET {' = ?, '.join(_MUTABLE)} = ? WHERE id = ?"
_changes = attrgetter(*_MUTABLE, "id")
_INSERT = f"INSERT INTO {{jobs}} ({COLUMNS}) VALUES ({', '.join('?' * len(COLUMNS.split()))})"
_PROMOTE_AT_ONCE = 5000


def transact(
    sql: Dialect, decide: Decide[T], ids: Collection[str], keys: Collection[str], skip_locked: bool
) -> Program[T]:
    # Jobs before records, each in key order, so that transactions queue instead of deadlocking.
    jobs: dict[str, JobRow] = {}
    if ids:
        among, params = sql.among("id", ids)
        lock = sql.skip_locked if skip_locked else sql.for_update
        rows = yield Statement(
            f"SELECT {COLUMNS} FROM {{jobs}} WHERE {among} ORDER BY id{lock}", params
        )
        jobs = {row[0]: job_row(row) for row in rows}
    stored = (yield from sql.lock_records(sorted(set(keys)))) if keys else []
    now = yield from sql.now()  # after the locks, which may have taken long
    records = {key: value for key, value, expires in stored if expires is None or expires > now}
    before = {job.id: (job.state, job.payload) for job in jobs.values()}

    tx = Transaction(now, jobs, records)
    result = decide(tx)

    tally = Tally()
    yield from _write_jobs(sql, tx, before, tally)
    for gate, count in sorted(tx.wakes.items()):
        rows = yield Statement(
            f"SELECT seq, queue, task FROM {{jobs}}{sql.using('gated')} WHERE gate = ? "
            f"ORDER BY priority DESC, due, seq LIMIT ?{sql.skip_locked}",
            (gate, count),
        )
        yield from _make_ready(sql, rows, State.WAITING, tally)
    if tx.puts:
        yield from sql.put_records([(key, *tx.puts[key]) for key in sorted(tx.puts)])
    if tx.deletes:
        among, params = sql.among("name", sorted(tx.deletes))
        yield Statement(f"DELETE FROM {{records}} WHERE {among}", params)
    yield from sql.tally(tally)
    return result


def _write_jobs(
    sql: Dialect, tx: Transaction, before: dict[str, tuple[State, bytes]], tally: Tally
) -> Program[None]:
    for job in (*tx.saved.values(), *tx.removed.values()):
        tally[before[job.id][0], job.queue, job.task] -= 1
    for job in (*tx.saved.values(), *tx.added.values()):
        tally[job.state, job.queue, job.task] += 1
    if tx.removed:
        among, params = sql.among("id", tx.removed)
        yield Statement(f"DELETE FROM {{jobs}} WHERE {among}", params)
    if tx.saved:
        yield Statement(_UPDATE, [_changes(job) for job in tx.saved.values()], many=True)
    payloads = [(j.payload, j.id) for j in tx.saved.values() if j.payload != before[j.id][1]]
    if payloads:
        yield Statement("UPDATE {jobs} SET payload = ? WHERE id = ?", payloads, many=True)
    if tx.added:
        yield Statement(_INSERT, [astuple(job) for job in tx.added.values()], many=True)


def promote(sql: Dialect) -> Program[None]:
    now = yield from sql.now()
    rows = yield Statement(
        f"SELECT seq, queue, task FROM {{jobs}}{sql.using('timed')} "
        f"WHERE {sql.in_state(State.SCHEDULED)} AND due <= ? ORDER BY due LIMIT ?{sql.skip_locked}",
        (now, _PROMOTE_AT_ONCE),
    )
    tally = Tally()
    yield from _make_ready(sql, rows, State.SCHEDULED, tally)
    yield from sql.tally(tally)


def _make_ready(sql: Dialect, rows: Rows, was: State, tally: Tally) -> Program[None]:
    if rows:
        tally.subtract((was, queue, task) for _, queue, task in rows)
        among, params = sql.among("seq", [row[0] for row in rows])
        yield Statement(f"UPDATE {{jobs}} SET state = 'ready', gate = NULL WHERE {among}", params)


def purge(sql: Dialect, limit: int, at_most: int) -> Program[Purged]:
    now = yield from sql.now()
    yield from sql.tidy_tallies()
    groups = yield from reads.groups()
    doomed: list[tuple[int, str, str, str, str, bool]] = []
    for state in sorted(FINAL):
        excess = sum(n for (s, _, _), n in groups.items() if s == state) - at_most
        select = (
            f"SELECT seq, id, state, queue, task, watched FROM {{jobs}}{sql.using('timed')} "
            f"WHERE {sql.in_state(state)} AND due <= ? ORDER BY due LIMIT ?{sql.skip_locked}"
        )
        room = limit - len(doomed)
        rows = yield Statement(select, (now, room))
        if len(rows) < min(excess, room):
            rows = yield Statement(select, (_END_OF_TIME, min(excess, room)))
        doomed += map(tuple, rows)

    if plain := [row for row in doomed if not row[5]]:
        among, params = sql.among("seq", [row[0] for row in plain])
        yield Statement(f"DELETE FROM {{jobs}} WHERE {among}", params)
        tally = Tally()
        tally.subtract(row[2:5] for row in plain)
        yield from sql.tally(tally)

    expired = yield Statement(
        f"SELECT name FROM {{records}} WHERE expires <= ? ORDER BY expires LIMIT ?{sql.skip_locked}",
        (now, limit),
    )
    if expired:
        among, params = sql.among("name", [row[0] for row in expired])
        yield Statement(f"DELETE FROM {{records}} WHERE {among}", params)
    return Purged(limit in (len(doomed), len(expired)), [row[1] for row in doomed if row[5]])


_END_OF_TIME = 1e18

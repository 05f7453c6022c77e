"""The writing operations that all SQL stores share. Each runs inside one transaction."""

from collections.abc import Collection
from typing import TypeVar

from tarry._stores.contract import FINAL, Decide, JobRow, Purged, State, Transaction
from tarry._stores.sql import reads
from tarry._stores.sql.dialect import COLUMNS, NO_EXPIRY, NO_STATE, Dialect, Tally, job_row
from tarry._stores.sql.statements import Program, Rows, Statement

T = TypeVar("T")

_STATE = JobRow.__struct_fields__.index("state")
_PROMOTE_AT_ONCE = 5000
_END_OF_TIME = 1e18


def transact(
    sql: Dialect, decide: Decide[T], ids: Collection[str], keys: Collection[str], skip_locked: bool
) -> Program[T]:
    # Jobs before records, each in key order, so that transactions queue instead of deadlocking.
    jobs = (yield from _lock_jobs(sql, sorted(set(ids)), skip_locked)) if ids else {}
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
            f"SELECT {sql.handle}, queue, task FROM {{jobs}}{sql.using('gated')} WHERE gate = ? "
            f"ORDER BY {sql.by_priority}, {sql.gate_due}, seq LIMIT ?{sql.skip_locked}",
            (gate, count),
        )
        yield from _make_ready(sql, rows, State.WAITING, tally)
    if sql.locks_gaps:
        tx.puts |= dict.fromkeys(tx.deletes.difference(keys), (b"", NO_EXPIRY))
    if tx.puts:
        yield from sql.put_records([(key, *tx.puts[key]) for key in sorted(tx.puts)])
    unused = {key for key, _, expires in stored if expires == NO_EXPIRY and key not in tx.puts}
    if deletes := tx.deletes | unused:
        yield from sql.delete("records", "name", sorted(deletes))
    yield from sql.tally(tally)
    return result


def _lock_jobs(sql: Dialect, ids: list[str], skip_locked: bool) -> Program[dict[str, JobRow]]:
    def select(ids: list[str]) -> Statement:
        among, params = sql.among("id", ids)
        lock = sql.skip_locked if skip_locked else sql.for_update
        text = f"SELECT {COLUMNS} FROM {sql.by_key('jobs')} WHERE {among} ORDER BY id{lock}"
        return Statement(text, params)

    rows = [] if sql.locks_gaps else [*(yield select(ids))]
    if len(rows) < len(ids) and sql.locks_rows and not skip_locked:
        absent = sorted(set(ids).difference(row[0] for row in rows))
        yield from sql.reserve_jobs(absent)
        rows += yield select(absent)
        # A deleted placeholder still keeps its id from others until the commit.
        if placeholders := [row[0] for row in rows if row[_STATE] == NO_STATE]:
            yield from sql.delete("jobs", "id", placeholders)
    return {row[0]: job_row(row) for row in rows if row[_STATE] != NO_STATE}


def _write_jobs(
    sql: Dialect, tx: Transaction, before: dict[str, tuple[State, bytes]], tally: Tally
) -> Program[None]:
    # A job that was added and removed again was never stored.
    removed = [job for job in tx.removed.values() if job.id in before]
    added = [job for job in tx.added.values() if job.id in tx.jobs]
    saved = list(tx.saved.values())
    for job in (*saved, *removed):
        tally[before[job.id][0], job.queue, job.task] -= 1
    for job in (*saved, *added):
        tally[job.state, job.queue, job.task] += 1
    if removed:
        yield from sql.delete("jobs", "id", [job.id for job in removed])
    if saved:
        payloads = {job.id: job.payload for job in saved if job.payload != before[job.id][1]}
        yield from sql.save_jobs(saved, payloads)
    if added:
        yield from sql.add_jobs(added)


def _due_first(sql: Dialect, state: State) -> str:
    due = sql.rest_due
    return f"FROM {sql.timed(state)} AND {due} <= ? ORDER BY {due} LIMIT ?{sql.skip_locked}"


def promote(sql: Dialect) -> Program[None]:
    now = yield from sql.now()
    rows = yield Statement(
        f"SELECT {sql.handle}, queue, task {_due_first(sql, State.SCHEDULED)}",
        (now, _PROMOTE_AT_ONCE),
    )
    tally = Tally()
    yield from _make_ready(sql, rows, State.SCHEDULED, tally)
    yield from sql.tally(tally)


def _make_ready(sql: Dialect, rows: Rows, was: State, tally: Tally) -> Program[None]:
    if rows:
        tally.subtract((was, queue, task) for _, queue, task in rows)
        among, params = sql.among(sql.handle, [row[0] for row in rows])
        text = f"UPDATE {sql.by_key('jobs')} SET state = 'ready', gate = NULL WHERE {among}"
        yield Statement(text, params, wait=False)


def purge(sql: Dialect, limit: int, at_most: int) -> Program[Purged]:
    yield from sql.tidy_tallies()
    now = yield from sql.now()
    groups = yield from reads.groups()
    doomed: list[tuple[object, str, str, str, str, bool]] = []
    for state in sorted(FINAL):
        excess = sum(n for (s, _, _), n in groups.items() if s == state) - at_most
        select = f"SELECT {sql.handle}, id, state, queue, task, watched {_due_first(sql, state)}"
        room = limit - len(doomed)
        rows = yield Statement(select, (now, room))
        if len(rows) < min(excess, room):
            rows = yield Statement(select, (_END_OF_TIME, min(excess, room)))
        doomed += map(tuple, rows)

    if plain := [row for row in doomed if not row[5]]:
        yield from sql.delete("jobs", sql.handle, [row[0] for row in plain])
        tally = Tally()
        tally.subtract(row[2:5] for row in plain)
        yield from sql.tally(tally)

    expired = yield Statement(
        f"SELECT name FROM {sql.by_expiry} WHERE expires <= ? "
        f"ORDER BY expires LIMIT ?{sql.skip_locked}",
        (now, limit),
    )
    if expired:
        yield from sql.delete("records", "name", [row[0] for row in expired])
    return Purged(limit in (len(doomed), len(expired)), [row[1] for row in doomed if row[5]])

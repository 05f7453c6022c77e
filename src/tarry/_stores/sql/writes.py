"""Promoting and purging, which all SQL stores share. Each runs inside one transaction."""

from tarry._stores.common.marked_queues import TOO_NEW
from tarry._stores.contract import FINAL, Purged, State
from tarry._stores.sql import reads
from tarry._stores.sql.dialect import CountDeltas, Dialect
from tarry._stores.sql.statements import Program, Rows, Statement

_PROMOTE_AT_ONCE = 5000
_END_OF_TIME = 1e18


def _due_first(sql: Dialect, state: State, condition: str = "") -> str:
    due = sql.rest_due
    return (
        f"FROM {sql.timed(state)}{condition} AND {due} <= ? ORDER BY {due} LIMIT ?{sql.skip_locked}"
    )


def promote(sql: Dialect) -> Program[float | None]:
    """Make due jobs ready. Return the time up to which only locked jobs remain, if there is one."""
    now = yield from sql.now()
    rows = yield Statement(
        f"SELECT {sql.handle}, queue, task {_due_first(sql, State.SCHEDULED)}",
        (now, _PROMOTE_AT_ONCE),
    )
    deltas = CountDeltas()
    yield from make_ready(sql, rows, State.SCHEDULED, deltas)
    yield from sql.update_counts(deltas)
    return now if len(rows) < _PROMOTE_AT_ONCE else None


def make_ready(sql: Dialect, rows: Rows, was: State, deltas: CountDeltas) -> Program[None]:
    if rows:
        deltas.subtract((was, queue, task) for _, queue, task in rows)
        among, params = sql.among(sql.handle, [row[0] for row in rows])
        text = f"UPDATE {sql.by_key('jobs')} SET state = 'ready', gate = NULL WHERE {among}"
        yield Statement(text, params, wait=False)


def purge(sql: Dialect, limit: int, at_most: int) -> Program[Purged]:
    yield from sql.merge_counts()
    if sql.separators:
        yield from sql.put_records([(key, b"", None) for key in sql.separators])
    now = yield from sql.now()
    groups = yield from reads.groups()
    prunable: list[tuple[object, str, str, str, str, bool]] = []
    for state in sorted(FINAL):
        counts = [(queue, n) for (s, queue, _), n in groups.items() if s == state]
        ours = [n for queue, n in counts if not TOO_NEW[0] <= queue < TOO_NEW[1]]
        excess = sum(ours) - at_most
        params = TOO_NEW if len(ours) < len(counts) else ()
        condition = " AND NOT (queue >= ? AND queue < ?)" if params else ""
        columns = f"{sql.handle}, id, state, queue, task, watched"
        select = f"SELECT {columns} {_due_first(sql, state, condition)}"
        remaining = limit - len(prunable)
        rows = yield Statement(select, (*params, now, remaining))
        if len(rows) < min(excess, remaining):
            rows = yield Statement(select, (*params, _END_OF_TIME, min(excess, remaining)))
        prunable += map(tuple, rows)

    if plain := [row for row in prunable if not row[5]]:
        yield from sql.delete("jobs", sql.handle, [row[0] for row in plain])
        deltas = CountDeltas()
        deltas.subtract(row[2:5] for row in plain)
        yield from sql.update_counts(deltas)

    expired = yield Statement(
        f"SELECT name FROM {sql.by_expiry} WHERE expires <= ? "
        f"ORDER BY expires LIMIT ?{sql.skip_locked}",
        (now, limit),
    )
    yield from sql.delete("records", "name", [row[0] for row in expired])
    return Purged(limit in (len(prunable), len(expired)), [row[1] for row in prunable if row[5]])

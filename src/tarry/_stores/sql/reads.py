"""The reading operations that all SQL stores share. None takes a lock."""

import sys
from collections.abc import Collection

from tarry._stores.contract import JobFilter, JobRow, Outlook, Record, State
from tarry._stores.sql.dialect import ACTIVE, COLUMNS, Dialect, job_row
from tarry._stores.sql.statements import Program, Statement

_WITHOUT_PAYLOAD = COLUMNS.replace("payload", "NULL")
_SORT_UP_TO = 5000


def get(sql: Dialect, ids: Collection[str], columns: str = COLUMNS) -> Program[dict[str, JobRow]]:
    if not ids:
        return {}
    among, params = sql.among("id", ids)
    rows = yield Statement(f"SELECT {columns} FROM {{jobs}} WHERE {among}", params)
    return {row[0]: job_row(row) for row in rows}


def groups() -> Program[dict[tuple[State, str, str], int]]:
    """How many resting jobs there are by state, queue and task."""
    rows = yield Statement(
        "SELECT state, queue, task, SUM(n) FROM {tallies} GROUP BY state, queue, task"
    )
    return {(State(state), queue, task): int(n) for state, queue, task, n in rows if n}


def count(sql: Dialect) -> Program[dict[str, dict[State, int]]]:
    # One statement, so that a job on the move is counted exactly once.
    parts = [
        f"SELECT queue, '{state}', COUNT(*) FROM {{jobs}}{sql.using(state)} "
        f"WHERE {sql.in_state(state)} GROUP BY queue"
        for state in ACTIVE
    ]
    parts.append("SELECT queue, state, SUM(n) FROM {tallies} GROUP BY queue, state")
    counts: dict[str, dict[State, int]] = {}
    for queue, state, n in (yield Statement(" UNION ALL ".join(parts))):
        if n:
            counts.setdefault(queue, {})[State(state)] = int(n)
    return counts


def outlook(sql: Dialect) -> Program[Outlook]:
    scheduled = yield Statement(
        f"SELECT due FROM {sql.timed(State.SCHEDULED)} ORDER BY {sql.rest_due} LIMIT 1", wait=False
    )
    # One index probe for each queue, however long it is.
    head = (
        f"SELECT queue, due FROM {{jobs}}{sql.using('ready')} WHERE {sql.in_state(State.READY)} "
        f"AND queue > ? ORDER BY queue, {sql.by_priority}, due LIMIT 1"
    )
    rows = yield Statement(head, ("",), wait=False)
    now = yield from sql.now()
    ready: dict[str, float] = {}
    while rows:
        queue, due = rows[0]
        ready[queue] = due
        rows = yield Statement(head, (queue,))
    return Outlook(now, ready, scheduled[0][0] if scheduled else None)


def find(sql: Dialect, where: JobFilter, limit: int, before: str | None) -> Program[list[JobRow]]:
    found: list[JobRow] = []
    while (wanted := limit - len(found)) > 0:
        ids = sorted(set((yield from _candidates(sql, where, wanted, before))), reverse=True)
        del ids[wanted:]
        jobs = yield from get(sql, ids, _WITHOUT_PAYLOAD)
        # A job can move on between the two statements.
        found += (jobs[i] for i in ids if i in jobs and where.state in (None, jobs[i].state))
        if len(ids) < wanted:
            break
        before = ids[-1]
    for job in found:
        job.payload = b""
    return found


def _candidates(
    sql: Dialect, where: JobFilter, limit: int, before: str | None
) -> Program[list[str]]:
    """Ids that include the highest `limit` matches, found without scanning unrelated jobs."""

    def select(index: str, match: JobFilter, count: int, newest: bool = True) -> Program[list[str]]:
        id = sql.ordered_id(index)
        tests = {"queue = ?": match.queue, "task = ?": match.task, "owner = ?": match.owner}
        given = {test: v for test, v in (tests | {f"{id} < ?": before}).items() if v is not None}
        state = sql.in_state(match.state) if match.state else "1 = 1"
        rows = yield Statement(
            f"SELECT id FROM {{jobs}}{sql.using(index)} WHERE {' AND '.join([state, *given])}"
            f"{f' ORDER BY {id} DESC' if newest else ''} LIMIT ?",
            [*given.values(), count],
        )
        return [row[0] for row in rows]

    if where.owner is not None:
        return (yield from select("owned", where, limit))
    if where == JobFilter():
        return (yield from select("id", where, limit))

    ids: list[str] = []
    for state in ACTIVE:
        if where.state in (None, state):
            # No index orders active jobs by id. A few can be sorted; many are soon met by id.
            match = JobFilter(state, where.queue, where.task)
            few = yield from select(state, match, _SORT_UP_TO, newest=False)
            ids += few if len(few) < _SORT_UP_TO else (yield from select("id", match, limit))
    if where.state not in ACTIVE:
        asked = (where.state, where.queue, where.task)
        for group in (yield from groups()):
            if all(wanted in (None, part) for wanted, part in zip(asked, group, strict=True)):
                ids += yield from select("listed", JobFilter(*group), limit)
    return ids


def read(sql: Dialect, keys: Collection[str]) -> Program[dict[str, bytes]]:
    if not keys:
        return {}
    among, params = sql.among("name", keys)
    unexpired, now = yield from sql.unexpired()
    rows = yield Statement(
        f"SELECT name, value FROM {{records}} WHERE {among} AND {unexpired}", [*params, *now]
    )
    return {row[0]: row[1] for row in rows}


def scan(
    sql: Dialect, prefix: str, limit: int, after: str | None, values: bool
) -> Program[list[Record]]:
    unexpired, now = yield from sql.unexpired()
    tests = {"name > ?": after} if after is not None and after >= prefix else {"name >= ?": prefix}
    if end := _first_beyond(prefix):
        tests["name < ?"] = end
    rows = yield Statement(
        f"SELECT name, {'value' if values else 'NULL'}, expires, LENGTH(value) FROM {{records}} "
        f"WHERE {' AND '.join(tests)} AND {unexpired} ORDER BY name LIMIT ?",
        [*tests.values(), *now, limit],
    )
    return [Record(key, value or b"", expires, size) for key, value, expires, size in rows]


def _first_beyond(prefix: str) -> str:
    """The lowest text above all that start with `prefix`, or "" if there is none."""
    prefix = prefix.rstrip(chr(sys.maxunicode))
    if not prefix:
        return ""
    following = ord(prefix[-1]) + 1
    return prefix[:-1] + chr(0xE000 if following == 0xD800 else following)  # skip the surrogates

"""The reading operations that all SQL stores share. None takes a lock."""

import sys
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from tarry._stores.common.marked_queues import PAUSE_KEYS, stored_name
from tarry._stores.contract import FORMAT, Front, JobFilter, JobRow, Line, PollResult, Record, State
from tarry._stores.sql import marked
from tarry._stores.sql.dialect import ACTIVE, COLUMNS, WITHOUT_PAYLOAD, Dialect
from tarry._stores.sql.statements import Program, Statement, unions

_SORT_UP_TO = 5000
_FEW_GROUPS, _SORT_PER_GROUP = 32, 40


def get(sql: Dialect, ids: Collection[str], payloads: bool) -> Program[dict[str, JobRow]]:
    if not ids:
        return {}
    among, params = sql.among("id", ids)
    columns = COLUMNS if payloads else WITHOUT_PAYLOAD
    rows = yield Statement(f"SELECT {columns} FROM {{jobs}} WHERE {among}", params)
    return (yield from marked.load_jobs(sql, rows))


def groups() -> Program[dict[tuple[State, str, str], int]]:
    """How many jobs are neither ready nor running, by state, stored queue name and task."""
    rows = yield Statement(
        "SELECT state, queue, task, SUM(n) FROM {tallies} GROUP BY state, queue, task"
    )
    return {(State(state), queue, task): int(n) for state, queue, task, n in rows if n}


def count(sql: Dialect) -> Program[dict[str, dict[State, int]]]:
    # One statement, so that a job that changes its state is counted exactly once.
    parts = [
        f"SELECT queue, '{state}', COUNT(*) FROM {{jobs}}{sql.using(state)} "
        f"WHERE {sql.in_state(state)} GROUP BY queue"
        for state in ACTIVE
    ]
    parts.append("SELECT queue, state, SUM(n) FROM {tallies} GROUP BY queue, state")
    rows = [row for row in (yield Statement(" UNION ALL ".join(parts))) if row[2]]
    resolved = yield from marked.resolve(sql, {row[0] for row in rows})
    counts: dict[str, dict[State, int]] = {}
    for name, state, n in rows:
        by_state = counts.setdefault(resolved[name][0], {})
        by_state[State(state)] = by_state.get(state, 0) + int(n)
    return counts


def polled(sql: Dialect) -> Program[PollResult]:
    scheduled = yield Statement(
        f"SELECT due FROM {sql.timed(State.SCHEDULED)} ORDER BY {sql.rest_due} LIMIT 1", wait=False
    )
    now, heads = yield from sql.heads()
    resolved = yield from marked.resolve(sql, heads)
    ready: dict[str, float] = {}
    for name in sorted(heads, key=heads.__getitem__):
        queue, min_format = resolved[name]
        if min_format <= FORMAT:
            ready.setdefault(queue, heads[name][1])
    return PollResult(now, ready, scheduled[0][0] if scheduled else None)


def fronts(sql: Dialect, lines: Sequence[Line]) -> Program[list[Front | None]]:
    selects = []
    for place, line in enumerate(lines):
        name, due, where = line.name, sql.wait_queue_due, f"{sql.using('gated')} WHERE gate = ?"
        if line.min_format is not None:
            name, due = stored_name(line.name, line.min_format), "due"
            where = f"{sql.using('ready')} WHERE {sql.in_state(State.READY)} AND queue = ?"
        params: list[object] = [place, name, float(line.lowest_due)]
        where += f" AND {due} >= ?"
        if line.priority is not None:
            where += f" AND {sql.has_priority}"
            params.append(line.priority)
        first = f"SELECT id, priority, due FROM {{jobs}}{where} ORDER BY {sql.by_priority}, {due}"
        selects.append(Statement(f"SELECT ? + 0, front.* FROM ({first} LIMIT 1) AS front", params))
    results = []
    for union in unions(selects):
        results.append((yield union))
    found = {int(place): Front(*front) for rows in results for place, *front in rows}
    return [found.get(place) for place in range(len(lines))]


def find(sql: Dialect, where: JobFilter, limit: int, before: str | None) -> Program[list[JobRow]]:
    filters = [where]
    if where.queue is not None:
        names = yield from marked.stored_names(where.queue)
        filters = [replace(where, queue=name) for name in names]
    found: list[JobRow] = []
    while (wanted := limit - len(found)) > 0:
        candidates: set[str] = set()
        for match in filters:
            candidates.update((yield from _candidates(sql, match, wanted, before)))
        ids = sorted(candidates, reverse=True)[:wanted]
        jobs = yield from get(sql, ids, payloads=False)
        # A job's state can change between the two statements.
        found += (jobs[i] for i in ids if i in jobs and where.state in (None, jobs[i].state))
        if len(ids) < wanted:
            break
        before = ids[-1]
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
            # No index orders active jobs by id. A few are sorted here. If there are many, reading
            # the id index from its end soon finds enough.
            match = JobFilter(state, where.queue, where.task)
            few = yield from select(state, match, _SORT_UP_TO, newest=False)
            ids += few if len(few) < _SORT_UP_TO else (yield from select("id", match, limit))
    if where.state not in ACTIVE:
        asked = (where.state, where.queue, where.task)
        sizes = yield from groups()
        matching = [
            group
            for group in sizes
            if all(wanted in (None, part) for wanted, part in zip(asked, group, strict=True))
        ]
        # Each group costs a search of the index. With many of them, two other ways may be quicker.
        if where.state and len(matching) > _FEW_GROUPS:
            in_state = sum(size for group, size in sizes.items() if group[0] is where.state)
            if in_state <= _SORT_PER_GROUP * len(matching):
                return (yield from select("listed", where, limit))
            if where == JobFilter(where.state):
                found = yield from _among_newest(sql, where.state, 3 * limit, before)
                if len(found) >= limit:
                    return found
        if matching:
            ids += yield from sql.newest_in_groups(matching, limit, before)
    return ids


def _among_newest(sql: Dialect, state: State, count: int, before: str | None) -> Program[list[str]]:
    """The ids of the jobs in a state, among the `count` jobs with the highest ids."""
    bound = [] if before is None else [before]
    rows = yield Statement(
        f"SELECT id, state FROM {{jobs}}{sql.using('id')}{' WHERE id < ?' * len(bound)} "
        "ORDER BY id DESC LIMIT ?",
        [*bound, count],
    )
    return [job_id for job_id, its_state in rows if its_state == state]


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
    conditions, params = [*tests], [*tests.values()]
    if PAUSE_KEYS[0].startswith(prefix) or prefix.startswith(PAUSE_KEYS[0]):
        conditions.append("NOT (name >= ? AND name < ?)")  # the store's own records
        params += PAUSE_KEYS
    hidden = [key for key in sql.separators if key.startswith(prefix)]
    conditions += ["name <> ?"] * len(hidden)
    params += hidden
    rows = yield Statement(
        f"SELECT name, {'value' if values else 'NULL'}, expires, LENGTH(value) FROM {{records}} "
        f"WHERE {' AND '.join(conditions)} AND {unexpired} ORDER BY name LIMIT ?",
        [*params, *now, limit],
    )
    return [Record(key, value or b"", expires, size) for key, value, expires, size in rows]


def _first_beyond(prefix: str) -> str:
    """The lowest text above all that start with `prefix`, or "" if there is none."""
    prefix = prefix.rstrip(chr(sys.maxunicode))
    if not prefix:
        return ""
    following = ord(prefix[-1]) + 1
    return prefix[:-1] + chr(0xE000 if following == 0xD800 else following)  # skip the surrogates

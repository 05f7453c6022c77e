"""Marked jobs in SQL. `common/marked_queues.py` explains how they are stored."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from tarry._stores.common import marked_queues
from tarry._stores.common.marked_queues import MARK, PAUSE_KEYS, PAUSED
from tarry._stores.contract import Claimed, JobRow, NewJob, State
from tarry._stores.sql.dialect import Dialect, job_row
from tarry._stores.sql.statements import Program, Rows, Statement

Job = TypeVar("Job", JobRow, NewJob)

Queues = dict[str, str]  # real queue names by stored name


def as_stored(jobs: Sequence[Job]) -> tuple[Sequence[Job], Queues]:
    """The jobs under their stored queue names, and the names that need a pause record."""
    marked = {(job.queue, job.min_format) for job in jobs if job.min_format > 1}
    if not marked:
        return jobs, {}
    names = {key: marked_queues.stored_name(*key) for key in marked}
    stored = [
        replace(job, queue=names[job.queue, job.min_format]) if job.min_format > 1 else job
        for job in jobs
    ]
    return stored, {name: queue for (queue, _), name in names.items()}


def put_pause_records(sql: Dialect, queues: Queues) -> Program[None]:
    keys = {marked_queues.pause_key(name): queue for name, queue in sorted(queues.items())}
    among, params = sql.among("name", keys)
    stored = yield Statement(f"SELECT name FROM {{records}} WHERE {among}", params)
    for (key,) in stored:
        del keys[key]
    if keys:
        yield from sql.put_records([(key, queue.encode(), None) for key, queue in keys.items()])


def resolve(sql: Dialect, names: Iterable[str]) -> Program[dict[str, tuple[str, int]]]:
    """The real queue name and the `min_format` for each stored name."""
    resolved = {}
    for name in names:
        queue, min_format = marked_queues.parse(name)
        if queue is None:
            select, key = "SELECT value FROM {records} WHERE name = ?", PAUSED + name
            rows = yield Statement(select, (key,))
            if not rows:  # the snapshot of a caller's transaction can be older than the record
                rows = yield Statement(select + sql.for_update, (key,))
            queue = rows[0][0].decode() if rows else name
        resolved[name] = queue, min_format
    return resolved


def load_jobs(sql: Dialect, rows: Iterable[Sequence[Any]]) -> Program[dict[str, JobRow]]:
    """Jobs by id, under their real queue names."""
    jobs = {row[0]: job_row(row) for row in rows}
    if marked := [job for job in jobs.values() if job.queue.startswith(MARK)]:
        resolved = yield from resolve(sql, {job.queue for job in marked})
        for job in marked:
            job.queue, job.min_format = resolved[job.queue]
    return jobs


def stored_names(queue: str) -> Program[list[str]]:
    """Every name under which jobs of `queue` may be stored, by any release."""
    rows = yield Statement(
        "SELECT name FROM {records} WHERE name >= ? AND name < ? AND value = ?",
        (*PAUSE_KEYS, queue.encode()),
    )
    return [queue, *(key.removeprefix(PAUSED) for (key,) in rows)]


def claim(sql: Dialect, names: Sequence[str], limit: int, token: str) -> Program[list[Claimed]]:
    """Claim from several stored queues, in one order.

    It chooses the jobs before it locks them. To lock the front of each queue first would hide
    jobs from other workers that this one then does not take.
    """
    claimed: list[Claimed] = []
    tried: set[str] = set()
    while len(claimed) < limit:
        # Look further each time, so that a long run of locked jobs takes few rounds.
        count = max(limit, len(tried)) - len(claimed)
        front = yield from _first_ready(sql, names, len(tried) + count)
        ids = [id for id in front if id not in tried][:count]
        if not ids:
            break
        tried.update(ids)
        among, params = sql.among("id", ids)
        # With state = 'ready', the planner could read the whole index of ready jobs.
        rows = yield Statement(
            f"SELECT id, task, attempt + 1, payload, notes, state FROM {sql.by_key('jobs')} "
            f"WHERE {among} AND state <> 'running'{sql.skip_locked}",
            params,
        )
        locked = {row[0]: Claimed(*row[:5]) for row in rows if row[5] == State.READY}
        claimed += [locked[id] for id in ids if id in locked][: limit - len(claimed)]
        if len(ids) < count:
            break
    if claimed:
        among, params = sql.among("id", [job.id for job in claimed])
        yield Statement(
            f"UPDATE {sql.by_key('jobs')} SET state = 'running', attempt = attempt + 1, "
            f"token = ?, started_at = ? WHERE {among}",
            [token, (yield from sql.now()), *params],
            wait=False,
        )
    return claimed


def _first_ready(sql: Dialect, names: Sequence[str], count: int) -> Program[list[str]]:
    """The ids of the first `count` ready jobs of each stored queue, merged in claim order."""
    select = (
        f"SELECT -priority, due, seq, id FROM {{jobs}}{sql.using('ready')} "
        f"WHERE {sql.in_state(State.READY)} AND queue = ? "
        f"ORDER BY {sql.by_priority}, due, seq LIMIT ?"
    )
    found: list[Rows] = []
    for name in names:
        found.append((yield Statement(select, (name, count), wait=name == names[-1])))
    return [row[3] for row in sorted(tuple(row) for rows in found for row in rows)]

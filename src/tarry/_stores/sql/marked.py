"""Marked jobs in SQL. `common/marked_queues.py` explains how they are stored."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from tarry._stores.common import marked_queues
from tarry._stores.common.marked_queues import MARK, PAUSE_KEYS, PAUSED
from tarry._stores.contract import JobRow, NewJob
from tarry._stores.sql.dialect import Dialect, job_row
from tarry._stores.sql.statements import Program, Statement, key_batches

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


def move(sql: Dialect, names: dict[str, str]) -> Program[None]:
    """Give locked jobs, by id, the stored queue names of a higher `min_format`."""
    for name in sorted(set(names.values())):
        for ids, more in key_batches([job_id for job_id in names if names[job_id] == name]):
            among, params = sql.among("id", ids)
            text = f"UPDATE {sql.by_key('jobs')} SET queue = ? WHERE {among}"
            yield Statement(text, [name, *params], wait=more)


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
    parsed = {name: marked_queues.parse(name) for name in names}
    missing = {PAUSED + name for name, (queue, _) in parsed.items() if queue is None}
    long_names: Queues = {}
    # The snapshot of a caller's transaction can be older than a record. A locking read is not.
    for lock in ("", sql.for_update):
        if missing:
            among, params = sql.among("name", missing)
            select = f"SELECT name, value FROM {sql.by_key('records')} WHERE {among}{lock}"
            for key, value in (yield Statement(select, params)):
                missing.remove(key)
                long_names[key.removeprefix(PAUSED)] = value.decode()
    return {
        name: (long_names.get(name, name) if queue is None else queue, min_format)
        for name, (queue, min_format) in parsed.items()
    }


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

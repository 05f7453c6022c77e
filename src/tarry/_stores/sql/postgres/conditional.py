"""`Store.insert_if` as one statement, which has a text for each pattern of changes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tarry._stores.contract import MAX_ESTIMATE_LAG, JobRow, RecordChange, State
from tarry._stores.sql.conditional import COLUMNS, job_values
from tarry._stores.sql.statements import Statement

_NOW = "date_part('epoch', statement_timestamp())"
_VALUE = f"SELECT value FROM {{records}} WHERE name = ? AND COALESCE(expires > {_NOW}, true)"
_ABSENT = "NOT EXISTS (SELECT FROM {records} WHERE name = ?)"
_UPDATE = "UPDATE {records} SET value = ?, expires = ? FROM job WHERE name = ?"
_COUNT = "INSERT INTO {tallies} (state, queue, task, n) SELECT state, queue, task, 1 FROM job"


@lru_cache(64)
def _text(present: int, updated: int, absent: int, waits: bool) -> str:
    tests = [f"{_NOW} - ? BETWEEN 0 AND {MAX_ESTIMATE_LAG}"]
    tests += [f"({_VALUE} FOR UPDATE) = ?"] * present + [_ABSENT] * absent
    writes = [_UPDATE] * updated + [_COUNT] * waits
    if absent:
        # If another client inserts a key meanwhile, the statement fails and is run again.
        rows = ", ".join(["(?::text, ?::bytea, ?::float8)"] * absent)
        writes.append(
            f"INSERT INTO {{records}} (name, value, expires) SELECT u.* FROM job, (VALUES {rows}) u"
        )
    return f"""
WITH job AS (
    INSERT INTO {{jobs}} ({", ".join(COLUMNS)}, enqueued_at, due)
    SELECT {"?, " * len(COLUMNS)}{_NOW}, {_NOW} WHERE {" AND ".join(tests)}
    ON CONFLICT (id) DO NOTHING RETURNING state, queue, task
){"".join(f", w{place} AS ({write})" for place, write in enumerate(writes))}
SELECT true, date_part('epoch', clock_timestamp()){", NULL" * (present + absent)} FROM job
UNION ALL
SELECT EXISTS (SELECT FROM {{jobs}} WHERE id = ?), date_part('epoch', clock_timestamp())
    {f", ({_VALUE})" * (present + absent)} WHERE NOT EXISTS (SELECT FROM job)
"""


def statements(job: JobRow, changes: Sequence[RecordChange]) -> list[Statement]:
    present = [change for change in changes if change.expected is not None]
    updated = [change for change in present if change.value is not None]
    absent = changes[len(present) :]
    params: list[Any] = [*job_values(job), job.enqueued_at]
    params += [value for c in present for value in (c.key, c.expected)]
    params += [c.key for c in absent]
    params += [value for c in updated for value in (c.value, c.expires, c.key)]
    params += [value for c in absent for value in (c.key, c.value, c.expires)]
    params += [job.id, *[c.key for c in changes]]
    text = _text(len(present), len(updated), len(absent), job.state is State.WAITING)
    return [Statement(text, params, alone=True)]

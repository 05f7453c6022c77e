"""What the SQL stores share for `Store.insert_if`.

Their programs give one row: whether the job is stored, the time, and the value of each record.
"""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from tarry._stores.contract import MAX_ESTIMATE_LAG, InsertAnswer, JobRow, RecordChange
from tarry._stores.sql.dialect import CountDeltas, Dialect, getter
from tarry._stores.sql.statements import Program, Rows, Statement

COLUMNS = (
    "id", "task", "queue", "priority", "payload", "owner", "notes", "watched", "gate", "state",
)  # fmt: skip
job_values = getter(*COLUMNS)


def locks_in_key_order(changes: Sequence[RecordChange]) -> bool:
    """A server locks the records that exist before it inserts the others."""
    return not any(a.expected is None and b.expected is not None for a, b in pairwise(changes))


def in_one_request(statements: Sequence[Statement]) -> Program[Rows]:
    """Give the rows of the last statement. They may arrive only with the commit."""
    rows: Rows = ()
    for statement in statements:
        rows = yield statement
    return rows


def step_by_step(sql: Dialect, job: JobRow, changes: Sequence[RecordChange]) -> Program[Rows]:
    """For a database in this process, where a transaction locks everything."""
    now = yield from sql.now()
    rows = (yield from sql.lock_records([c.key for c in changes], True)) if changes else ()
    found = {key: value for key, value, expires in rows if expires is None or expires > now}
    values = [found.get(change.key) for change in changes]
    if (yield Statement("SELECT 1 FROM {jobs} WHERE id = ?", (job.id,))):
        return [(True, now, *values)]
    holds = values == [change.expected for change in changes]
    if holds := holds and 0 <= now - job.enqueued_at <= MAX_ESTIMATE_LAG:
        yield from sql.add_jobs([replace(job, enqueued_at=now, due=now)])
        puts = [(c.key, c.value, c.expires) for c in changes if c.value is not None]
        yield from sql.put_records(puts)
        yield from sql.update_counts(CountDeltas([(job.state, job.queue, job.task)]))
    return [(holds, now, *values)]


def answer(rows: Rows, changes: Sequence[RecordChange]) -> InsertAnswer:
    ((inserted, now, *values),) = rows
    pairs = () if inserted else zip(changes, values, strict=True)
    return InsertAnswer(bool(inserted), float(now), {c.key: v for c, v in pairs if v is not None})

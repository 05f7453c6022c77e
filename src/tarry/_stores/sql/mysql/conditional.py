"""`Store.insert_if` as statements that are sent together, with their BEGIN and COMMIT.

The first inserts the job if the conditions hold. Each later write happens only if the statement
before it has written a row.
"""

from collections.abc import Sequence

from tarry._stores.contract import MAX_ESTIMATE_LAG, JobRow, RecordChange, State
from tarry._stores.sql.conditional import COLUMNS, job_values
from tarry._stores.sql.statements import Statement

_RECORD = "FROM {records} FORCE INDEX (PRIMARY) WHERE name = ?"
_VALUE = f"SELECT value {_RECORD} AND (expires IS NULL OR expires > @@timestamp)"
_INSERT = (
    f"INSERT INTO {{jobs}} ({', '.join(COLUMNS)}, enqueued_at, due) "
    "SELECT ?, @@timestamp, @@timestamp FROM DUAL "
    f"WHERE @@timestamp - ? BETWEEN 0 AND {MAX_ESTIMATE_LAG}"
)
_ROW = "SELECT ? FROM DUAL WHERE ROW_COUNT() > 0"
_COUNT = f"INSERT INTO {{tallies}} (state, queue, task, n) {_ROW}"
_REPLACE = " ON DUPLICATE KEY UPDATE value = VALUES(value), expires = VALUES(expires)"


def statements(job: JobRow, changes: Sequence[RecordChange]) -> list[Statement]:
    present = [change for change in changes if change.expected is not None]
    absent = changes[len(present) :]
    tests = f" AND ({_VALUE} FOR UPDATE) = ?" * len(present)
    tests += f" AND NOT EXISTS (SELECT 1 {_RECORD})" * len(absent)
    params = [list(job_values(job)), job.enqueued_at]
    params += [value for c in present for value in (c.key, c.expected)] + [c.key for c in absent]
    found = [Statement(f"{_INSERT}{tests} ON DUPLICATE KEY UPDATE id = id", params, wait=False)]
    if job.state is State.WAITING:
        found.append(Statement(_COUNT, [[job.state, job.queue, job.task, 1]], wait=False))
    # If another client inserts an absent key meanwhile, the transaction fails and is run again.
    # The replacements come last, because one that changes nothing counts no row.
    for some, tail in (absent, ""), (present, _REPLACE):
        if rows := [[c.key, c.value, c.expires] for c in some if c.value is not None]:
            select = " UNION ALL ".join([_ROW] * len(rows))
            text = f"INSERT INTO {{records}} (name, value, expires) {select}{tail}"
            found.append(Statement(text, rows, wait=False))
    answer = "SELECT EXISTS (SELECT 1 FROM {jobs} WHERE id = ?) AS i, @@timestamp"
    answer += f", ({_VALUE}) AS v" * len(changes)
    return [*found, Statement(answer, [job.id, *[c.key for c in changes]], wait=False)]

"""Giving a store a long history quickly, by writing the rows that workers would have left."""

from tarry._core.ids import new_id
from tarry._stores.contract import JobRow, State

_AT_ONCE = 10_000
_TASKS = [("default", "history.notify"), ("exports", "history.export"), ("mail", "history.send")]
_MONTH = 30 * 86400


def _row(number, state, now):
    queue, task = _TASKS[number % len(_TASKS)]
    payload = b'{"args":{"number":%d}}' % number
    row = JobRow(new_id(), task, queue, 0, None, now, payload, state, now + _MONTH)
    if state is State.SUCCEEDED:
        row.attempt, row.token, row.result = 1, "history/1", b"null"
        row.started_at = row.finished_at = now
    return row


def fill(app, finished=0, scheduled=0):
    store = app._core.store
    for state, total in ((State.SUCCEEDED, finished), (State.SCHEDULED, scheduled)):
        for first in range(0, total, _AT_ONCE):
            now, numbers = store.now(), range(first, min(first + _AT_ONCE, total))
            rows = [_row(number, state, now) for number in numbers]
            store.transact(lambda tx, rows=rows: [tx.add(row) for row in rows])

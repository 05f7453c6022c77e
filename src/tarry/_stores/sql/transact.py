"""`Store.transact` in SQL: lock and read, decide, write."""

from collections.abc import Collection, Container, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

from tarry._stores.common import marked_queues
from tarry._stores.contract import Decide, Finishing, JobRow, State, Transaction
from tarry._stores.sql import marked, writes
from tarry._stores.sql.dialect import (
    COLUMNS,
    JOB_COLUMNS,
    NO_EXPIRY,
    NO_STATE,
    WITHOUT_PAYLOAD,
    CountDeltas,
    Dialect,
)
from tarry._stores.sql.finishing import empty_queues
from tarry._stores.sql.statements import Program, Rows, Statement, key_batches, together

T = TypeVar("T")

_QUEUE, _STATE, _PAYLOAD = map(JOB_COLUMNS.index, ("queue", "state", "payload"))
_SLOW = 1.0  # seconds; a decision that took longer is kept for the next attempt

JobRows = dict[str, Sequence[Any]]  # as they are stored, by id


class PauseRecordsMissing(Exception):
    """Nothing was written. Commit the pause records of `queues`, then run the transaction again."""

    def __init__(self, queues: marked.Queues) -> None:
        self.queues = queues


class _Decision(Generic[T]):
    """What `decide` returned, and its writes in the form in which they are stored."""

    def __init__(self, decide: Decide[T], tx: Transaction, rows: JobRows) -> None:
        started = monotonic()
        self.inputs = rows, dict(tx.records), tx.finished, tx.empty_queues
        self.result = decide(tx)
        # A job that was added and removed again was never stored.
        self.removed = [id for id in tx.removed if id in rows]
        self.saved = list(tx.saved.values())
        self.payloads = {
            j.id: j.payload for j in self.saved if j.payload != (rows[j.id][_PAYLOAD] or b"")
        }
        added: list[JobRow] = [job for job in tx.added.values() if job.id in tx.jobs]
        self.added, self.marked_queues = marked.as_stored(added)
        raised, queues = marked.as_stored([j for j in self.saved if _is_raised(j, rows[j.id])])
        self.requeued = {job.id: job.queue for job in raised}  # to their new stored queue names
        self.marked_queues |= queues
        self.puts, self.deletes, self.unblocks = tx.puts, tx.deletes, tx.unblocks

        self.deltas = CountDeltas((job.state, job.queue, job.task) for job in self.added)
        for job in (*self.saved, *(tx.removed[id] for id in self.removed)):
            self.deltas[rows[job.id][_STATE], rows[job.id][_QUEUE], job.task] -= 1
        for job in self.saved:
            queue = self.requeued.get(job.id) or rows[job.id][_QUEUE]
            self.deltas[job.state, queue, job.task] += 1
        self.was_slow = monotonic() - started > _SLOW


def _is_raised(job: JobRow, stored: Sequence[Any]) -> bool:
    return job.min_format > 1 and job.min_format > marked_queues.parse(stored[_QUEUE])[1]


class Transact(Generic[T]):
    """One call of `transact`. The store may run its program several times.

    A server ends a transaction whose client is silent, also if the client is only busy in
    `decide`. The next attempt then locks and reads again. If it reads the same, it writes the
    decision that was already made.
    """

    def __init__(
        self,
        decide: Decide[T],
        ids: Collection[str],
        keys: Collection[str],
        skip_locked: bool = False,
        finishing: Finishing | None = None,
        payloads: bool = True,
    ) -> None:
        self._columns = COLUMNS if payloads else WITHOUT_PAYLOAD
        self._decide, self._finishing = decide, finishing
        self._ids, self._keys = sorted(set(ids)), sorted(set(keys))
        self.skip_locked = skip_locked
        self._decision: _Decision[T] | None = None
        self._decided_early = False

    def decide_early(self, now: float) -> None:
        """Decide before the transaction begins. Only for a call that reads nothing."""
        self._decision = _Decision(self._decide, Transaction(now, {}, {}), {})
        self._decided_early = True

    def program(self, sql: Dialect, paused: Container[str]) -> Program[T]:
        """`paused` holds the stored queue names whose pause records are known to be committed."""
        placeholders: set[str] = set()
        if not self._decided_early:
            placeholders = yield from self._read_and_decide(sql)
        decision = self._decision
        assert decision is not None
        if missing := {n: q for n, q in decision.marked_queues.items() if n not in paused}:
            if sql.locks_rows:  # a new record would stay locked until the caller commits
                raise PauseRecordsMissing(missing)
            yield from marked.put_pause_records(sql, missing)
        yield from self._write(sql, decision, placeholders)
        return decision.result

    def _read_and_decide(self, sql: Dialect) -> Program[set[str]]:
        """Return the keys of the absent records that were locked with a placeholder."""
        # Lock jobs before records, each in key order. Then transactions wait and do not deadlock.
        # The time is read after the locks, which may have taken long.
        finishing = self._finishing or Finishing([])
        if self.skip_locked:  # then no job needs a second statement, which would break that order
            finished, rows, found, waiters, empty, now = yield from together(
                [
                    sql.end_jobs(finishing.endings),
                    self._lock_jobs(sql),
                    self._lock_records(sql),
                    sql.lock_waiters(self._columns, finishing.waiters),
                    empty_queues(sql, finishing.queues),
                ],
                sql.now,
            )
            rows |= {row[0]: row for row in waiters}
        else:
            rows = yield from self._lock_jobs(sql)
            found = yield from self._lock_records(sql)
            finished, waiters, empty, now = set(), [], set(), (yield from sql.now())
        stored = [record for batch in found for record in batch]
        records = {key: value for key, value, expires in stored if expires is None or expires > now}
        last = self._decision
        if not (last and last.was_slow and last.inputs == (rows, records, finished, empty)):
            tx = Transaction(now, (yield from marked.load_jobs(sql, rows.values())), records)
            tx.finished, tx.empty_queues = finished, empty
            tx.waiters = [tx.jobs[row[0]] for row in waiters]
            self._decision = _Decision(self._decide, tx, rows)
        return {key for key, _, expires in stored if expires == NO_EXPIRY}

    def _lock_jobs(self, sql: Dialect) -> Program[JobRows]:
        rows: JobRows = {}
        for ids, _ in key_batches(self._ids):
            rows |= yield from _lock_jobs(sql, self._columns, ids, self.skip_locked)
        return rows

    def _lock_records(self, sql: Dialect) -> Program[list[Rows]]:
        """The rows are there once the next statement that waits has run."""
        found: list[Rows] = []
        for keys, more in key_batches(self._keys):
            if self.skip_locked:
                yield from sql.wait_briefly_for(keys)
            found.append((yield from sql.lock_records(keys, wait=more)))
        return found

    def _write(self, sql: Dialect, decision: _Decision[T], placeholders: set[str]) -> Program[None]:
        puts, deletes = decision.puts, decision.deletes
        if self.skip_locked:
            for keys, _ in key_batches(sorted((deletes | puts.keys()).difference(self._keys))):
                yield from sql.wait_briefly_for(keys)
        yield from sql.delete("jobs", "id", decision.removed)
        if decision.saved:
            yield from sql.save_jobs(decision.saved, decision.payloads)
        yield from marked.move(sql, decision.requeued)
        if decision.added:
            yield from sql.add_jobs(decision.added)
        deltas = decision.deltas.copy()
        if decision.unblocks:
            rows = yield from sql.lock_waiters(f"{sql.handle}, queue, task", decision.unblocks)
            yield from writes.make_ready(sql, rows, State.WAITING, deltas)
        if sql.locks_gaps:
            puts = puts | dict.fromkeys(deletes.difference(self._keys), (b"", NO_EXPIRY))
        if puts:
            yield from sql.put_records([(key, *puts[key]) for key in sorted(puts)])
        unused = placeholders.difference(puts)
        yield from sql.delete("records", "name", sorted(deletes | unused))
        yield from sql.update_counts(deltas)


def _lock_jobs(
    sql: Dialect, columns: str, ids: Sequence[str], skip_locked: bool
) -> Program[JobRows]:
    def select(ids: Sequence[str]) -> Statement:
        among, params = sql.among("id", ids)
        lock = sql.skip_locked if skip_locked else sql.for_update
        text = f"SELECT {columns} FROM {sql.by_key('jobs')} WHERE {among} ORDER BY id{lock}"
        return Statement(text, params)

    rows = [] if sql.locks_gaps else [*(yield select(ids))]
    if len(rows) < len(ids) and sql.locks_rows and not skip_locked:
        absent = sorted(set(ids).difference(row[0] for row in rows))
        yield from sql.reserve_jobs(absent)
        rows += yield select(absent)
        # Even after it is deleted, a placeholder keeps its id locked until the commit.
        yield from sql.delete("jobs", "id", [row[0] for row in rows if row[_STATE] == NO_STATE])
    return {row[0]: row for row in rows if row[_STATE] != NO_STATE}

"""The statements of MySQL and MariaDB.

InnoDB locks every row that it looks at, so each locking statement names its index.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tarry._errors import StoreUnavailable
from tarry._stores.common.metadata_edits import edit_of
from tarry._stores.contract import Checkpoint, Claimed, ClaimRequest, JobRow, NewJob, State, Success
from tarry._stores.sql.dialect import (
    ACTIVE,
    BRIEF_WAIT,
    COLUMNS,
    MUTABLE,
    NO_EXPIRY,
    NO_STATE,
    CountDeltas,
    Dialect,
    Heads,
    getter,
    job_values,
)
from tarry._stores.sql.mysql import queues
from tarry._stores.sql.server.batches import split
from tarry._stores.sql.statements import Program, Rows, Statement, in_turn, key_batches, unions

T = TypeVar("T")

_NOW = "@@timestamp"  # unlike NOW(), it has no time zone
_UNEXPIRED = f"(expires IS NULL OR expires > {_NOW})"
_JOBS = "{jobs} FORCE INDEX (PRIMARY)"
_INDEXES = {"id": "PRIMARY", "ready": "line", "running": "line"}
_BYTES_AT_ONCE = 400_000  # under 1 MiB even in hex
_KEYS_AT_ONCE = 2000
_DELETE_AT_ONCE = 250
_INTO = (
    "INSERT INTO {jobs} (id, task, queue, priority, payload, owner, notes, enqueued_at, due, state)"
)
_INTO_RECORDS = "INSERT INTO {records} (name, value, expires)"
_KEEP = "ON DUPLICATE KEY UPDATE id = id"  # INSERT IGNORE would hide other errors too
_new = getter("id", "task", "queue", "priority", "payload", "owner", "notes")
_mutable = getter(*MUTABLE)


def _weigh(row: Iterable[Any]) -> int:
    return 150 + sum([len(value) for value in row if isinstance(value, (bytes, str))])


def _values(
    head: str, row: str, rows: Iterable[Sequence[Any]], tail: str = ""
) -> Iterator[Statement]:
    """INSERT statements of a bounded size. The ? in `row` is replaced by all values of a row."""
    for part in split(map(list, rows), _weigh, _BYTES_AT_ONCE):
        yield Statement(f"{head} VALUES {','.join([row] * len(part))} {tail}", part)


def _some(keys: Iterable[str]) -> Iterator[list[str]]:
    return split(keys, lambda key: 150 + len(key), 200 * _KEYS_AT_ONCE)


class MySQLDialect(Dialect):
    name = "mysql"
    quote = "`"
    handle = "id"
    by_priority, has_priority = "place", "place = -(?)"
    rest_due, wait_queue_due = "rest_due", "gate_due"
    by_expiry = "{records} FORCE INDEX (expiring)"
    locks_rows = True
    # When pages split or merge, InnoDB turns a caller's row lock at REPEATABLE READ into a lock on
    # the gap before that row. Keys under these prefixes grow with time, so every new one
    # would fall into the gap before the next prefix. These keys sort between the prefixes.
    separators = (
        "children0",
        "edge0",
        "history0",
        "log0",
        "signal0",
        "step0",
        "steplog0",
        "tag0",
        "task0",
        "timer0",
        "unwind0",
    )

    def __init__(self, prefix: str, timeout: float, locks_gaps: bool = False) -> None:
        self._prefix, self._timeout = prefix, timeout
        self.locks_gaps = locks_gaps
        self._last_heads: Heads = {}

    def in_state(self, state: State) -> str:
        return f"state = '{state}' AND rest_due = 0" if state in ACTIVE else f"rest = '{state}'"

    def timed(self, state: State) -> str:
        return f"{{jobs}} FORCE INDEX (line) WHERE state = '{state}'"

    def using(self, index: str) -> str:
        return f" FORCE INDEX ({_INDEXES.get(index, index)})"

    def by_key(self, table: str) -> str:
        return f"{{{table}}} FORCE INDEX (PRIMARY)"

    def among(self, column: str, values: Collection[Any]) -> tuple[str, list[Any]]:
        return f"{column} IN (?)", [list(values)]

    def now(self) -> Program[float]:
        return float((yield Statement(f"SELECT {_NOW}"))[0][0])

    def unexpired(self) -> Program[tuple[str, list[Any]]]:
        yield from ()
        return _UNEXPIRED, []

    def find_schema_table(self) -> Statement:
        return Statement(
            "SELECT 1 FROM information_schema.tables "
            f"WHERE table_schema = DATABASE() AND table_name = '{self._prefix}schema'"
        )

    def wait_briefly_for(self, keys: Sequence[str]) -> Program[None]:
        # InnoDB's lock timeout is in whole seconds, but a limit on a statement's time also ends a
        # wait. The first comment sets it on MariaDB and the second on MySQL. The search also waits
        # for a row that another transaction has inserted and not yet committed.
        # With COUNT(*), a small table would be scanned, and the scan would wait for other keys.
        seconds = BRIEF_WAIT + len(keys) / 5000
        yield Statement(
            f"/*M! SET STATEMENT max_statement_time = {seconds:.3f} FOR */ "
            f"SELECT /*+ MAX_EXECUTION_TIME({seconds * 1000:.0f}) */ COUNT(expires) "
            f"FROM {self.by_key('records')} WHERE name IN (?) FOR UPDATE",
            (list(keys),),
            wait=False,
        )

    def migrating(self, program: Program[T]) -> Program[T]:
        lock = f"SELECT GET_LOCK(CONCAT('tarry', CRC32(DATABASE()), '{self._prefix}'), ?)"
        if (yield Statement(lock, (int(self._timeout) + 1,)))[0][0] != 1:
            raise StoreUnavailable("another process is still migrating the store")
        result = yield from program
        yield Statement("COMMIT", wait=False)
        yield Statement("DO RELEASE_ALL_LOCKS()", wait=False)
        return result

    def insert(self, jobs: Sequence[NewJob]) -> Program[None]:
        if all(job.at is None and job.delay <= 0 for job in jobs):
            for insert in _values(_INTO, f"(?,{_NOW},{_NOW},'ready')", map(_new, jobs), _KEEP):
                yield insert._replace(alone=len(insert.params) == len(jobs))
            return
        # Only new jobs may be counted. If another client inserts an id meanwhile, this is retried.
        found = []
        for batch, more in key_batches(jobs):
            select = "SELECT id FROM {jobs} WHERE id IN (?)"
            found.append((yield Statement(select, ([job.id for job in batch],), wait=more)))
        now = yield from self.now()
        seen = {row[0] for rows in found for row in rows}
        deltas = CountDeltas()

        def new_rows() -> Iterator[JobRow]:
            for job in jobs:
                if job.id not in seen:
                    seen.add(job.id)
                    row = job.row(now)
                    deltas[row.state, row.queue, row.task] += 1
                    yield row

        yield from self.add_jobs(new_rows())
        yield from self.update_counts(deltas)

    def heads(self) -> Program[tuple[float, Heads]]:
        now, heads = yield from queues.heads(self, self._last_heads)
        self._last_heads = heads
        return now, heads

    def claim(self, requests: Sequence[ClaimRequest], token: str) -> Program[list[Claimed]]:
        jobs = yield from queues.lock_first(self, requests)
        for ids in _some(job.id for job in jobs):
            yield Statement(
                f"UPDATE {_JOBS} SET state = 'running', attempt = attempt + 1, token = ?, "
                f"started_at = {_NOW} WHERE id IN (?)",
                (token, ids),
                wait=False,
            )
        return jobs

    def finish(self, successes: Sequence[Success]) -> Program[list[str]]:
        by_token: dict[str, set[str]] = {}
        for success in successes:
            by_token.setdefault(success.token, set()).add(success.id)
        # Read counts, because the driver decodes rows slowly. Read ids only if some are missing.
        owned = f"FROM {_JOBS} WHERE id IN (?) AND token = ? AND state = 'running' AND NOT watched"
        counting = f"SELECT queue, task, COUNT(*) {owned} GROUP BY queue, task{self.skip_locked}"
        parts = []
        for token, wanted in by_token.items():
            for ids in _some(sorted(wanted)):
                parts.append((ids, token, (yield Statement(counting, (ids, token), wait=False))))
        now = yield from self.now()
        deltas = CountDeltas()
        running: set[tuple[str, str]] = set()
        for ids, token, counts in parts:
            if sum(n for _, _, n in counts) < len(ids):
                select = f"SELECT id, queue, task {owned}{self.skip_locked}"
                rows = yield Statement(select, (ids, token))
                ids, counts = [row[0] for row in rows], [(*row[1:], 1) for row in rows]
            for queue, task, n in counts:
                deltas[State.SUCCEEDED, queue, task] += n
            running.update((id, token) for id in ids)
        alike: dict[tuple[bytes, float], list[str]] = {}
        for success in successes:
            if (success.id, success.token) in running:
                alike.setdefault((success.result, success.keep), []).append(success.id)
        for (result, keep), all_ids in alike.items():
            for ids in _some(all_ids):
                yield Statement(
                    f"UPDATE {_JOBS} SET state = 'succeeded', result = ?, finished_at = ?, due = ? "
                    "WHERE id IN (?)",
                    (result, now, now + keep, ids),
                    wait=False,
                )
        yield from self.update_counts(deltas)
        done = {id for ids in alike.values() for id in ids}
        return [success.id for success in successes if success.id not in done]

    def checkpoint(self, checkpoints: Sequence[Checkpoint]) -> Program[set[str]]:
        select = (
            f"SELECT id, token, SHA2(notes, 256) FROM {_JOBS} "
            f"WHERE id IN (?) AND state = 'running'{self.skip_locked}"
        )
        running: set[Sequence[Any]] = set()
        for ids in _some(sorted(c.id for c in checkpoints)):
            running.update((yield Statement(select, (ids,))))
        alike: dict[tuple[int, bytes], list[str]] = {}
        records: dict[str, bytes] = {}
        for c in checkpoints:
            digest, kept, tail = edit_of(c, "sha256")
            if (c.id, c.token, digest.hex()) in running:
                alike.setdefault((kept, tail), []).append(c.id)
                records |= c.records
        update = (
            f"UPDATE {_JOBS} SET notes = CONCAT(LEFT(notes, ?), ?), watched = 1 WHERE id IN (?)"
        )
        for edit, all_ids in alike.items():
            for ids in _some(all_ids):
                yield Statement(update, (*edit, ids), wait=False)
        yield from self.put_records([(key, records[key], None) for key in sorted(records)])
        return {id for ids in alike.values() for id in ids}

    def lock_waiters(self, columns: str, counts: Mapping[str, int]) -> Program[Rows]:
        first, found = f"({self._first_waiters(columns, '?', '?')})", []
        for union in unions([Statement(first, pair) for pair in sorted(counts.items())]):
            found.append((yield union))
        return [row for rows in found for row in rows]

    def reserve_jobs(self, ids: Sequence[str]) -> Program[None]:
        row = f"(?,'','',0,'',NULL,'',0,0,'{NO_STATE}')"
        return in_turn(_values(_INTO, row, zip(ids), _KEEP))

    def add_jobs(self, jobs: Iterable[JobRow]) -> Program[None]:
        return in_turn(_values(f"INSERT INTO {{jobs}} ({COLUMNS})", "(?)", map(job_values, jobs)))

    def save_jobs(self, jobs: Sequence[JobRow], payloads: dict[str, bytes]) -> Program[None]:
        # The rows exist and are locked, so this only updates. No UPDATE gives many rows different
        # values. Columns that it does not name keep their values.
        head = f"INSERT INTO {{jobs}} (id, {', '.join(MUTABLE)}, task, queue, priority, "
        changes = ", ".join(f"{column} = VALUES({column})" for column in MUTABLE)
        rows = ((job.id, *_mutable(job)) for job in jobs)
        tail = f"ON DUPLICATE KEY UPDATE {changes}"
        yield from in_turn(_values(f"{head}enqueued_at, payload)", "(?,'','',0,0,'')", rows, tail))
        text = "UPDATE {jobs} SET payload = ? WHERE id = ?"
        yield from in_turn(Statement(text, (payload, id)) for id, payload in payloads.items())

    def delete(self, table: str, column: str, keys: Sequence[Any]) -> Program[None]:
        # With a list of keys, MariaDB's DELETE scans a small table and ignores an index hint.
        for batch, more in key_batches(keys):
            for start in range(0, len(batch), _DELETE_AT_ONCE):
                some = batch[start : start + _DELETE_AT_ONCE]
                listed = " UNION ALL ".join(["SELECT ? AS k"] * len(some))
                yield Statement(
                    f"DELETE t FROM ({listed}) AS listed STRAIGHT_JOIN {{{table}}} AS t "
                    f"FORCE INDEX (PRIMARY) ON t.{column} = listed.k",
                    some,
                    wait=more and start == 0,
                )

    def lock_records(self, keys: Sequence[str], wait: bool) -> Program[Rows]:
        row, keep = f"(?,'',{NO_EXPIRY})", "ON DUPLICATE KEY UPDATE name = name"
        yield from in_turn(_values(_INTO_RECORDS, row, zip(keys), keep))
        # At REPEATABLE READ, only a locking read sees rows newer than the caller's snapshot.
        select = f"SELECT name, value, expires FROM {self.by_key('records')} WHERE name IN (?)"
        return (yield Statement(f"{select} FOR UPDATE", (list(keys),), wait=wait))

    def put_records(self, records: Sequence[tuple[str, bytes, float | None]]) -> Program[None]:
        tail = "ON DUPLICATE KEY UPDATE value = VALUES(value), expires = VALUES(expires)"
        return in_turn(_values(_INTO_RECORDS, "(?)", records, tail))

    def add_to_counts(self, changes: Sequence[tuple[str, str, str, int]]) -> Program[None]:
        return in_turn(_values("INSERT INTO {tallies} (state, queue, task, n)", "(?)", changes))

    def merge_counts(self) -> Program[None]:
        yield Statement("SELECT 1 FROM {schema} WHERE version = 1 FOR UPDATE", wait=False)
        # A plain read, which neither sees nor waits for the rows of open transactions.
        rows = yield Statement("SELECT seq, state, queue, task, n FROM {tallies} LIMIT 50000")
        sums = CountDeltas()
        for _, state, queue, task, n in rows:
            sums[state, queue, task] += n
        if len(rows) > len(sums):
            yield from self.delete("tallies", "seq", [row[0] for row in rows])
            yield from self.update_counts(sums)

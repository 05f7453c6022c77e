"""The store contract in terms of a dialect's statements and a way to run them."""

import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from tarry._errors import ConfigError
from tarry._stores.contract import (
    Checkpoint,
    Claimed,
    ClaimRequest,
    Decide,
    Finishing,
    Front,
    InsertAnswer,
    JobFilter,
    JobRow,
    Line,
    NewJob,
    PollResult,
    Purged,
    Record,
    RecordChange,
    RecordLocked,
    State,
    Store,
    Success,
)
from tarry._stores.sql import conditional, marked, reads, schema, writes
from tarry._stores.sql.borrowed import joining
from tarry._stores.sql.borrowed.aiosqlite_thread import run_on_thread
from tarry._stores.sql.borrowed.drivers import AsyncBorrowed, Borrowed
from tarry._stores.sql.borrowed.unwrap import aunwrap, unwrap
from tarry._stores.sql.dialect import Dialect
from tarry._stores.sql.statements import Names, Program, Rows, Statement
from tarry._stores.sql.transact import PauseRecordsMissing, Transact

T = TypeVar("T")

_LOCKED_JOB_RETRY = 0.05  # seconds until a due job that was locked is looked at again


class SQLStore(Store):
    path: str | None = None  # of the database, where that is a file

    def __init__(self, dialect: Dialect, namespace: str, timeout: float, migrate: bool) -> None:
        self.timeout = timeout
        self._sql = dialect
        self._names = Names(namespace, dialect.quote)
        self._may_migrate = migrate
        self._checked = False
        self._paused: set[str] = set()  # stored queue names that are known to have a pause record
        # For callers' connections
        self._borrowed_sql, self._borrowed_names = dialect, self._names
        self._database_id: tuple[Any, ...] | None = None

    @abstractmethod
    def _query(self, program: Callable[[], Program[T]]) -> T:
        """Run statements that only read."""

    @abstractmethod
    def _commit(self, program: Callable[[], Program[T]]) -> T:
        """Run statements in one transaction, from the start again if that is safe and needed."""

    def _commit_or_give_up(self, program: Callable[[], Program[T]]) -> T:
        """`_commit`, but it does not try again after `RecordLocked`."""
        return self._commit(program)

    def _read(self, program: Callable[[], Program[T]]) -> T:
        if not self._checked:
            self._check_schema()
        return self._query(program)

    def _write(self, program: Callable[[], Program[T]]) -> T:
        if not self._checked:
            self._check_schema()
        return self._commit(program)

    def _pending(self) -> list[str]:
        return schema.upgrade(self._sql.name, self._query(self._sql.version), self.description)

    def _check_schema(self) -> None:
        if self._pending():
            if not self._may_migrate:
                raise self._outdated()
            self.migrate()
        self._checked = True

    def _outdated(self) -> ConfigError:
        return ConfigError(f"{self.description} has a missing or older schema: run `tarry migrate`")

    def _upgrade(self, allowed: bool = True) -> Program[tuple[int, int]]:
        version = yield from self._sql.version()
        for text in schema.upgrade(self._sql.name, version, self.description):
            if not allowed:
                raise self._outdated()
            yield Statement(text)
        return version.latest, max(version.latest, len(schema.migrations(self._sql.name)))

    def migrate(self) -> tuple[int, int]:
        return self._commit(lambda: self._sql.migrating(self._upgrade()))

    def migration_sql(self) -> str:
        return "\n".join(f"{text.format_map(self._names)};\n" for text in self._pending())

    def _pause(self, queues: marked.Queues) -> None:
        """Commit the pause records of stored queues, before any job is stored in them."""
        if not self._paused.issuperset(queues):
            self._write(lambda: marked.put_pause_records(self._sql, queues))
            self._paused.update(queues)

    def insert(self, jobs: Sequence[NewJob]) -> bool:
        if jobs:
            stored, queues = marked.as_stored(jobs)
            self._pause(queues)
            self._insert(stored)
        return False

    def _insert(self, jobs: Sequence[NewJob]) -> None:
        self._write(lambda: self._sql.insert(jobs))

    def insert_if(self, job: JobRow, changes: Sequence[RecordChange]) -> InsertAnswer | None:
        if self._sql.locks_rows and not conditional.locks_in_key_order(changes):
            return None
        if not self._checked:
            self._check_schema()
        (stored,), queues = marked.as_stored([job])
        self._pause(queues)
        return conditional.answer(self._insert_if(stored, changes), changes)

    def _insert_if(self, job: JobRow, changes: Sequence[RecordChange]) -> Rows:
        return self._commit(lambda: conditional.step_by_step(self._sql, job, changes))

    def poll(self) -> PollResult:
        polled = self._read(lambda: reads.polled(self._sql))
        if polled.next_due is None or polled.next_due > polled.now:
            return polled
        promoted_until = self._write(lambda: writes.promote(self._sql))
        polled = self._read(lambda: reads.polled(self._sql))
        if promoted_until and polled.next_due is not None and polled.next_due <= promoted_until:
            # Another transaction holds that job. A time in the past would make workers poll
            # without a break until it ends.
            polled.next_due = polled.now + _LOCKED_JOB_RETRY
        return polled

    def fronts(self, lines: Sequence[Line]) -> list[Front | None]:
        return self._read(lambda: reads.fronts(self._sql, lines)) if lines else []

    def claim_many(self, requests: Sequence[ClaimRequest], token: str) -> list[Claimed]:
        if not (wanted := [request for request in requests if request.limit > 0]):
            return []
        return self._write(lambda: self._sql.claim(wanted, token))

    def finish(self, successes: Sequence[Success]) -> list[str]:
        if not successes:
            return []
        if not self._checked:
            self._check_schema()
        try:
            return self._commit_or_give_up(lambda: self._sql.finish(successes))
        except RecordLocked:
            return self._commit(lambda: self._sql.finish_unlocked(successes))

    def checkpoint(self, checkpoints: Sequence[Checkpoint]) -> set[str]:
        if not checkpoints:
            return set()
        if not self._checked:
            self._check_schema()
        try:
            return self._commit_or_give_up(lambda: self._sql.checkpoint(checkpoints))
        except RecordLocked:
            return set()

    def transact(
        self,
        decide: Decide[T],
        *,
        jobs: Collection[str] = (),
        records: Collection[str] = (),
        skip_locked: bool = False,
        finishing: Finishing | None = None,
        payloads: bool = True,
    ) -> T:
        if not self._checked:
            self._check_schema()
        call = Transact(decide, jobs, records, skip_locked, finishing, payloads)
        if not (jobs or records or finishing):
            call.decide_early(self.now())
        commit = self._commit_or_give_up if skip_locked else self._commit
        while True:
            try:
                return commit(lambda: call.program(self._sql, self._paused))
            except PauseRecordsMissing as missing:
                self._pause(missing.queues)

    def transact_on(
        self,
        connection: object,
        decide: Decide[T],
        *,
        jobs: Collection[str] = (),
        records: Collection[str] = (),
    ) -> T:
        borrowed = unwrap(connection)
        database_id = borrowed.run(self._locate(borrowed), self._names)
        if database_id != self._database_id:
            self._accept_database(database_id)
        call = Transact(decide, jobs, records)
        while True:
            try:
                return borrowed.run(self._step(borrowed, call), self._borrowed_names)
            except PauseRecordsMissing as missing:
                self._pause(missing.queues)

    async def atransact_on(
        self,
        connection: object,
        decide: Decide[T],
        *,
        jobs: Collection[str] = (),
        records: Collection[str] = (),
    ) -> T:
        import asyncio

        borrowed = await aunwrap(connection)
        if not isinstance(borrowed, AsyncBorrowed):
            return await run_on_thread(
                borrowed, lambda inner: self.transact_on(inner, decide, jobs=jobs, records=records)
            )
        database_id = await borrowed.run(self._locate(borrowed), self._names)
        if database_id != self._database_id:
            await asyncio.to_thread(self._accept_database, database_id)
        call = Transact(decide, jobs, records)
        while True:
            try:
                return await borrowed.run(self._step(borrowed, call), self._borrowed_names)
            except PauseRecordsMissing as missing:
                await asyncio.to_thread(self._pause, missing.queues)

    def _locate(self, borrowed: Borrowed) -> Program[tuple[Any, ...]]:
        if borrowed.dialect != self._sql.name:
            raise self._foreign_connection()
        return joining.locate(borrowed)

    def _accept_database(self, database_id: tuple[Any, ...]) -> None:
        """Accept connections to `database_id` from now on, or raise if the store is elsewhere."""
        file = database_id[2]
        if not (self.path and file and os.path.realpath(self.path) == os.path.realpath(file)):
            raise self._foreign_connection()
        self._database_id = database_id

    def _step(self, borrowed: Borrowed, call: Transact[T]) -> Program[T]:
        def program() -> Program[T]:
            # Only SQLite gets here unchecked. The caller has its one write lock, so the migration
            # must run on the caller's connection. A rollback would undo it, so it is checked again.
            if not self._checked:
                yield from self._upgrade(self._may_migrate)
            return (yield from call.program(self._borrowed_sql, self._paused))

        return joining.join(borrowed, program())

    def get(self, ids: Collection[str], *, payloads: bool = True) -> dict[str, JobRow]:
        return self._read(lambda: reads.get(self._sql, ids, payloads))

    def find(self, where: JobFilter, limit: int, before: str | None = None) -> list[JobRow]:
        return self._read(lambda: reads.find(self._sql, where, limit, before))

    def count(self) -> dict[str, dict[State, int]]:
        return self._read(lambda: reads.count(self._sql))

    def read(self, keys: Collection[str]) -> dict[str, bytes]:
        return self._read(lambda: reads.read(self._sql, keys))

    def scan(
        self, prefix: str, limit: int, after: str | None = None, *, values: bool = True
    ) -> list[Record]:
        return self._read(lambda: reads.scan(self._sql, prefix, limit, after, values))

    def purge(self, limit: int, at_most: int) -> Purged:
        return self._write(lambda: writes.purge(self._sql, limit, at_most))

    def now(self) -> float:
        return self._read(self._sql.now)

"""Running a dialect's programs on pooled connections, in as few round trips as they allow."""

import itertools
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from tarry._errors import StoreUnavailable, TarryError
from tarry._stores.common.url import URL
from tarry._stores.contract import JobRow, NewJob, RecordChange, RecordLocked
from tarry._stores.sql.borrowed import joining
from tarry._stores.sql.conditional import in_one_request
from tarry._stores.sql.dialect import Dialect
from tarry._stores.sql.server.connection import (
    ABANDONED_AFTER,
    Conflict,
    ConnectionLost,
    NoAnswer,
    SQLConnection,
)
from tarry._stores.sql.server.options import pool_size
from tarry._stores.sql.server.pool import SQLPool
from tarry._stores.sql.statements import Names, Program, Rows, Statement, run
from tarry._stores.sql.store import SQLStore
from tarry._stores.timeouts import call_timeout

T = TypeVar("T")

_MERGE_COUNTS_EVERY = 1000
_MAX_CONFLICTS = 30
_MAX_SLOW_ATTEMPTS = 4
_LONG_SILENCE = ABANDONED_AFTER / 2


class _Attempt:
    """One run of a program. A statement without `wait` is sent together with the next one."""

    def __init__(
        self, connection: SQLConnection, write: bool, deadline: float, timeout: float
    ) -> None:
        self._connection, self._write, self._timeout = connection, write, timeout
        self._batch: list[Statement] = []
        self._rows: list[list[Sequence[Any]]] = []
        self._started = self._answered = monotonic()
        self._wait_for = deadline - self._started
        self.worked = 0.0  # seconds from the start to the last request
        self.was_silent = False  # for so long that the server may have ended the transaction
        self.may_have_committed = False

    def run(self, program: Program[T]) -> T:
        result = run(program, self._execute)
        if self._batch or self._connection.in_transaction:
            self._send(commit=self._write)
        return result

    def _execute(self, statement: Statement) -> Rows:
        rows: list[Sequence[Any]] = []
        self._batch.append(statement)
        self._rows.append(rows)
        if statement.alone:
            self._write, self.may_have_committed = False, True
        if statement.wait:
            self._send(commit=False)
        return rows

    def _send(self, commit: bool) -> None:
        connection, now = self._connection, monotonic()
        self.worked = now - self._started
        if connection.in_transaction and now - self._answered > _LONG_SILENCE:
            # Ask first. If the connection broke under the COMMIT, its outcome would be unknown.
            self.was_silent = True
            connection.exchange([Statement("SELECT 1")], now + self._wait_for)
        if commit:
            if connection.in_transaction and connection.closed_by_server():
                raise ConnectionLost("the server ended the transaction")
            self.may_have_committed = True
        begin = self._write and not connection.in_transaction
        answers = connection.exchange(self._batch, monotonic() + self._wait_for, begin, commit)
        # Each answer shows that the server is alive, so the next request gets the full timeout.
        self._answered, self._wait_for = monotonic(), self._timeout
        for rows, answer in zip(self._rows, answers, strict=True):
            rows += answer
        self._batch, self._rows = [], []


class ServerStore(SQLStore):
    def __init__(
        self, dialect: Dialect, url: URL, namespace: str, timeout: float, migrate: bool
    ) -> None:
        super().__init__(dialect, namespace, timeout, migrate)
        self.description = url.description
        self._url = url
        self._pool = SQLPool(self._connect, pool_size(url))
        self._scheduling = itertools.count(1)

    @abstractmethod
    def _connect(self) -> SQLConnection: ...

    @abstractmethod
    def _conditional_insert(self, job: JobRow, changes: Sequence[RecordChange]) -> list[Statement]:
        """The statements of `insert_if`, which take one round trip."""

    def _query(self, program: Callable[[], Program[T]]) -> T:
        return self._run(program, write=False, repeatable=True)

    def _commit(self, program: Callable[[], Program[T]]) -> T:
        return self._run(program, write=True, repeatable=False)

    def _commit_or_give_up(self, program: Callable[[], Program[T]]) -> T:
        return self._run(program, write=True, repeatable=False, wait_for_locks=False)

    def _run(
        self,
        program: Callable[[], Program[T]],
        write: bool,
        repeatable: bool,
        wait_for_locks: bool = True,
    ) -> T:
        """Run a program, and again after a conflict, a lock timeout or a lost connection."""
        timeout = call_timeout(self.timeout)
        deadline = monotonic() + timeout
        conflicts = losses = 0
        while True:
            attempt = None
            try:
                connection = self._pool.take(deadline)
                attempt = _Attempt(connection, write, deadline, timeout)
                return self._run_on(connection, attempt, program)
            except NoAnswer:
                raise StoreUnavailable(
                    f"{self.description} did not answer within {timeout:g} s"
                ) from None
            except (Conflict, RecordLocked, ConnectionLost) as error:
                failure = error
            slow = attempt is not None and attempt.was_silent
            if attempt and slow:
                deadline += attempt.worked
            late = monotonic() > deadline
            if isinstance(failure, RecordLocked):
                if late or not wait_for_locks:
                    raise failure
                time.sleep(random.uniform(0, 0.05))
            elif isinstance(failure, Conflict):
                conflicts += 1
                if late or conflicts == _MAX_CONFLICTS:
                    raise StoreUnavailable(f"{self.description} refused: {failure}")
                time.sleep(random.uniform(0, 0.002 * conflicts))
            else:
                losses += 1
                if slow and losses >= _MAX_SLOW_ATTEMPTS:
                    raise StoreUnavailable(
                        f"{self.description} ended a transaction {losses} times, because this "
                        f"process took over {ABANDONED_AFTER} s to prepare it while its jobs or "
                        "records kept changing. Nothing was written. Write fewer jobs at a time"
                    )
                safe = attempt and (repeatable or not attempt.may_have_committed)
                if late or not safe or (losses > 1 and not slow):
                    raise StoreUnavailable(f"{self.description} is unavailable: {failure}")

    def _run_on(
        self, connection: SQLConnection, attempt: _Attempt, program: Callable[[], Program[T]]
    ) -> T:
        reusable = False
        try:
            result = attempt.run(program())
            reusable = True
            return result
        except ConnectionLost:
            self._pool.close_idle()  # the other connections are most likely broken too
            raise
        except Exception:
            with suppress(ConnectionLost, TarryError):
                connection.rollback(monotonic() + min(self.timeout, 1.0))
                reusable = True
            raise
        finally:
            if reusable:
                self._pool.give(connection)
            else:
                self._pool.discard(connection)

    def _accept_database(self, database_id: tuple[Any, ...]) -> None:
        # Asked each time, because a restart or a failover changes the answer.
        if self._query(lambda: joining.identify(self._sql.name)) != database_id:
            raise self._foreign_connection()
        if not self._checked:
            self._check_schema()
        self._borrowed_names = self._full_names()
        self._database_id = database_id

    def _full_names(self) -> Names:
        """Names that mean the store's tables on any connection to its database."""
        return self._names

    def _insert(self, jobs: Sequence[NewJob]) -> None:
        if not self._checked:
            self._check_schema()
        ways = iter([self._sql.insert_fresh])
        self._run(lambda: next(ways, self._sql.insert_again)(jobs), write=True, repeatable=True)
        # Scheduling appends to the table of counts, and there may be no worker to merge its rows.
        if (jobs[0].delay or jobs[0].at) and next(self._scheduling) % _MERGE_COUNTS_EVERY == 0:
            with suppress(TarryError):
                self._commit(self._sql.merge_counts)

    def _insert_if(self, job: JobRow, changes: Sequence[RecordChange]) -> Rows:
        statements = self._conditional_insert(job, changes)
        return self._run(lambda: in_one_request(statements), write=True, repeatable=True)

    def close(self) -> None:
        self._pool.close_idle()

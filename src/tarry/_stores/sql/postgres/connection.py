"""A connection to PostgreSQL, driven through psycopg's libpq layer.

That layer lets every wait have a deadline, and lets several statements share a round trip.
"""

import re
from collections.abc import Sequence
from time import monotonic

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

from tarry._errors import StoreUnavailable
from tarry._forking import run_blocking
from tarry._stores.common.pool import ServerFull
from tarry._stores.common.url import URL
from tarry._stores.contract import RecordLocked
from tarry._stores.sql.postgres import wire
from tarry._stores.sql.postgres.options import PostgresOptions
from tarry._stores.sql.postgres.session import settings_statement
from tarry._stores.sql.server.connection import (
    Conflict,
    ConnectionLost,
    SQLConnection,
    time_left,
    wait_for_socket,
)
from tarry._stores.sql.statements import Names, Rows, Statement, numbered
from tarry._stores.timeouts import call_timeout

_OLDEST = 13
# libpq gives no error code for a failure to connect, so these match its message.
_SERVER_FULL = re.compile(
    "too many clients|too many connections|connection slots are reserved"
    "|no more connections allowed|max client connections reached|max clients reached",  # poolers
    re.IGNORECASE,
)
_MISCONFIGURED = re.compile(
    "authentication failed|no password supplied|does not exist|no such database|no such user"
    "|pg_hba.conf|not permitted to log in|permission denied for database|does not support SSL"
    r"|certificate|channel binding|invalid \S+ value|invalid port number|could not match"
    "|unsupported startup parameter|unrecognized configuration parameter"
    "|invalid value for parameter|invalid command-line argument"
)

_BEGIN = Statement("BEGIN ISOLATION LEVEL READ COMMITTED")
_COMMIT = Statement("COMMIT")
_DESCRIBE = Statement(
    "SELECT pg_backend_pid(), current_setting('server_encoding'), "
    "COALESCE(current_schema()::text, '')"
)
_SYNC, _ROWS = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.TUPLES_OK
_FAILED = pq.ExecStatus.FATAL_ERROR


class PostgresConnection(SQLConnection):
    """Behind a pooler it keeps nothing in the session: no setting, no prepared statement."""

    def __init__(self, url: URL, options: PostgresOptions, names: Names, timeout: float) -> None:
        super().__init__()
        self._url, self._names, self._timeout = url, names, timeout
        try:
            self._connection = run_blocking(
                lambda: psycopg.connect(options.conninfo, autocommit=True)
            )
        except psycopg.Error as error:
            reason = " ".join(str(error).split())
            if _SERVER_FULL.search(reason):
                raise ServerFull(reason) from None
            if _MISCONFIGURED.search(reason):
                raise url.error(reason) from None
            raise ConnectionLost(reason) from None
        self._pg = self._connection.pgconn
        self._loader = Transformer()
        self._texts: dict[str, tuple[bytes, list[str]]] = {}
        self._prepared: dict[str, bytes] = {}
        self.direct = False  # whether it reaches the server without a pooler
        try:
            self._set_up(options, monotonic() + timeout)
        except BaseException as error:
            self.close()
            # A pooler accepts its client first, and learns only later that the server is full.
            if isinstance(error, ConnectionLost) and _SERVER_FULL.search(str(error)):
                raise ServerFull(error) from None
            raise

    def _set_up(self, options: PostgresOptions, deadline: float) -> None:
        if (version := self._pg.server_version // 10000) < _OLDEST:
            raise self._url.error(f"it is PostgreSQL {version}; tarry needs {_OLDEST} or later")
        self._pg.enter_pipeline_mode()
        self._local_settings = settings_statement(options, self._timeout, version, local=True)
        pid, encoding, schema = self.exchange([_DESCRIBE], deadline)[0][0]
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise self._url.error(f"its encoding is {encoding}; tarry needs UTF8")
        if schema.startswith("pg_temp"):
            raise self._url.error("its search_path starts with pg_temp, whose tables do not last")
        # A pooler tells its client a process id that is not the server's.
        if pid == self._pg.backend_pid:
            settings = settings_statement(options, self._timeout, version, local=False)
            self.exchange([settings], deadline)
            self.direct = True

    def exchange(
        self, batch: Sequence[Statement], deadline: float, begin: bool = False, commit: bool = False
    ) -> list[Rows]:
        if not (self.direct or begin or self.in_transaction):
            begin = commit = True  # the settings last only for a transaction
        head = [] if not begin else [_BEGIN] if self.direct else [_BEGIN, self._local_settings]
        self.in_transaction |= begin
        answers = self._round_trip([*head, *batch, *[_COMMIT] * commit], deadline)
        self.in_transaction &= not commit
        return answers[len(head) : len(head) + len(batch)]

    def rollback(self, deadline: float) -> None:
        if self.in_transaction:
            self._round_trip([Statement("ROLLBACK")], deadline, prepare=False)
            self.in_transaction = False

    def _round_trip(
        self, batch: Sequence[Statement], deadline: float, prepare: bool = True
    ) -> list[Rows]:
        pg, prepare = self._pg, prepare and self.direct
        requests = []
        for sql, params, *_ in batch:
            if sql not in self._texts:
                source, elements = numbered(sql.format_map(self._names))
                self._texts[sql] = source.encode(), elements
            text, elements = self._texts[sql]
            requests.append((sql, text, *wire.dump(params, elements)))

        preparing: dict[str, bytes] = {}
        expected: list[str | None] = []  # for each result, the statement that it prepares
        try:
            for sql, text, values, formats in requests:
                if prepare:
                    if not (name := self._prepared.get(sql) or preparing.get(sql)):
                        name = preparing[sql] = b"s%d" % (len(self._prepared) + len(preparing))
                        pg.send_prepare(name, text)
                        expected.append(sql)
                    pg.send_query_prepared(name, values, formats, pq.Format.BINARY)
                else:
                    pg.send_query_params(text, values, None, formats, pq.Format.BINARY)
                expected.append(None)
            pg.pipeline_sync()
            results = self._receive(deadline)
        except psycopg.OperationalError as error:
            self.close()
            raise ConnectionLost(" ".join(str(error).split())) from None
        except BaseException:
            self.close()  # it may have a request half sent, or an answer half read
            raise

        answers: list[Rows] = []
        for prepared, result in zip(expected, results, strict=False):
            if result.status == _FAILED:
                raise self._failure(result)
            if prepared:
                self._prepared[prepared] = preparing[prepared]
            elif result.status == _ROWS and result.ntuples:
                self._loader.set_pgresult(result)
                answers.append(self._loader.load_rows(0, result.ntuples, tuple))
                self._loader.set_pgresult(None)
            else:
                answers.append(())
        if len(results) > len(expected):
            raise self._failure(results[-1])  # the implicit commit failed
        return answers

    def _receive(self, deadline: float) -> list[PGresult]:
        pg = self._pg
        while pg.flush():
            deadline = self._wait(deadline, write=True)
        results: list[PGresult] = []
        while True:
            while pg.is_busy():
                deadline = self._wait(deadline)
            result = pg.get_result()
            if result is None:
                if pg.status != pq.ConnStatus.OK:
                    raise ConnectionLost("the server closed the connection")
            elif result.status == _SYNC:
                return results
            elif result.status == _FAILED and isinstance(
                error := self._failure(result), ConnectionLost
            ):
                raise error
            else:
                results.append(result)

    def _wait(self, deadline: float, write: bool = False) -> float:
        while not wait_for_socket(self._pg.socket, time_left(deadline), write):
            pass
        self._pg.consume_input()
        return monotonic() + call_timeout(self._timeout)  # progress shows that the server is alive

    def _failure(self, result: PGresult) -> Exception:
        def field(which: pq.DiagnosticField) -> str:
            return (result.error_field(which) or b"").decode(errors="replace")

        # Only the primary message: the detail may quote a job's arguments.
        code, reason = field(pq.DiagnosticField.SQLSTATE), field(pq.DiagnosticField.MESSAGE_PRIMARY)
        if code in ("40001", "40P01", "23505"):
            return Conflict(reason)
        if code == "55P03":
            return RecordLocked(f"{self._url.description}: another transaction holds a lock")
        # After 25006 (read-only) it connects again, because the name may now lead to a new primary.
        if code in ("", "25006") or field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR":
            return ConnectionLost(reason or "the server closed the connection")
        if code in ("42501", "42P01", "42P07", "3F000"):  # privileges, tables, schemas
            return self._url.error(reason)
        return StoreUnavailable(f"{self._url.description} failed: {reason}")

    def notifications(self) -> list[bytes]:
        """The payloads that have arrived."""
        try:
            self._pg.consume_input()
        except psycopg.OperationalError as error:
            raise ConnectionLost(str(error)) from None
        return [notification.extra for notification in iter(self._pg.notifies, None)]

    def fileno(self) -> int:
        try:
            return self._pg.socket
        except psycopg.OperationalError as error:
            raise ConnectionLost(str(error)) from None

    def _disconnect(self) -> None:
        self._connection.close()

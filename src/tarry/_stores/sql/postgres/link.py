"""A connection to PostgreSQL, driven through psycopg's libpq layer.

That layer lets every wait have a deadline, and lets several statements share a round trip.
"""

import math
from collections.abc import Sequence
from time import monotonic

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGresult

from tarry._errors import StoreUnavailable
from tarry._stores.common.pool import ServerFull
from tarry._stores.sql.postgres import wire
from tarry._stores.sql.server.address import Address
from tarry._stores.sql.server.link import ABANDONED_AFTER, Conflict, Link, Lost, ready, time_left
from tarry._stores.sql.statements import Names, Rows, Statement, numbered

_OLDEST = 13
# Options that only other drivers know, found in URLs that an application shares with tarry.
_FOREIGN = (
    "prepared_statement_cache_size", "statement_cache_size", "prepare_threshold", "pgbouncer",
    "async_fallback", "command_timeout",
)  # fmt: skip
# libpq gives no error code for a failure to connect.
_HOPELESS = (
    "authentication failed", "no password supplied", "does not exist", "no such database",
    "no such user", "pg_hba.conf", "not permitted to log in", "permission denied for database",
    "does not support SSL", "certificate", "invalid sslmode", "invalid integer value",
    "unsupported startup parameter", "invalid port number",
)  # fmt: skip
_FULL = (
    "too many clients", "too many connections", "connection slots are reserved",
    "no more connections allowed", "max client connections reached", "max clients reached",
)  # fmt: skip
_UNPLANNED = ("seqscan", "bitmapscan", "sort", "hashjoin", "mergejoin")

_BEGIN = Statement("BEGIN ISOLATION LEVEL READ COMMITTED")
_COMMIT = Statement("COMMIT")
_SYNC, _ROWS = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.TUPLES_OK
_FAILED = pq.ExecStatus.FATAL_ERROR


def conninfo(address: Address, timeout: float) -> str:
    given = {
        "user": address.user,
        "password": address.password,
        "dbname": address.database,
        "host": ",".join(host for host, _ in address.hosts),
        "port": ",".join(str(port or "") for _, port in address.hosts),
    }
    options = {name: value for name, value in address.options.items() if name not in _FOREIGN}
    if ssl := options.pop("ssl", "").lower():  # asyncpg's name
        options.setdefault("sslmode", {"true": "require", "false": "disable"}.get(ssl, ssl))
    defaults = {
        "connect_timeout": str(math.ceil(timeout / len(address.hosts))),
        "fallback_application_name": "tarry",
        "keepalives_idle": "30",
    }
    if len(address.hosts) > 1:
        defaults["target_session_attrs"] = "read-write"
    settings = defaults | {k: v for k, v in given.items() if v} | options
    try:
        return make_conninfo("", **settings | {"client_encoding": "UTF8"})
    except psycopg.ProgrammingError as error:
        raise address.unusable(str(error).strip()) from None


def _settings(timeout: float, local: bool) -> Statement:
    settings = {f"enable_{step}": "off" for step in _UNPLANNED} | {
        "jit": "off",  # a step that is off but unavoidable looks costly enough to compile
        "max_parallel_workers_per_gather": "0",
        "lock_timeout": str(math.ceil(timeout * 1000)),
        "idle_in_transaction_session_timeout": f"{ABANDONED_AFTER}s",
        "tcp_user_timeout": f"{ABANDONED_AFTER}s",  # for a client that stops reading its rows
    }
    if not local:
        settings["plan_cache_mode"] = "force_generic_plan"
        settings["default_transaction_isolation"] = "read committed"
    calls = (f"set_config('{name}', '{value}', {local})" for name, value in settings.items())
    return Statement(f"SELECT {', '.join(calls)}")


class PostgresLink(Link):
    """Behind a pooler it keeps nothing in the session: no setting, no prepared statement."""

    def __init__(self, address: Address, conninfo: str, names: Names, timeout: float) -> None:
        self._address, self._names, self._timeout = address, names, timeout
        try:
            self._connection = psycopg.connect(conninfo, autocommit=True)
        except psycopg.Error as error:
            reason = " ".join(str(error).split())
            if any(words in reason.lower() for words in _FULL):
                raise ServerFull(reason) from None
            if any(words in reason for words in _HOPELESS):
                raise address.unusable(reason) from None
            raise Lost(reason) from None
        self._pg = self._connection.pgconn
        self._loader = Transformer()
        self._texts: dict[str, tuple[bytes, list[str]]] = {}
        self._prepared: dict[str, bytes] = {}
        self._local_settings = _settings(timeout, local=True)
        self.direct = False
        try:
            self._set_up(monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def _set_up(self, deadline: float) -> None:
        if (version := self._pg.server_version // 10000) < _OLDEST:
            raise self._address.unusable(f"it is PostgreSQL {version}; tarry needs {_OLDEST}+")
        self._pg.enter_pipeline_mode()
        ask = Statement("SELECT pg_backend_pid(), current_setting('server_encoding')")
        pid, encoding = self._round_trip([ask], deadline)[0][0]
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise self._address.unusable(f"its encoding is {encoding}; tarry needs UTF8")
        # A pooler greets its client with a made-up process id.
        if pid == self._pg.backend_pid:
            self._round_trip([_settings(self._timeout, local=False)], deadline)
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
            raise Lost(" ".join(str(error).split())) from None
        except BaseException:
            self.close()  # in mid-conversation it is of no more use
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
                    raise Lost("the server closed the connection")
            elif result.status == _SYNC:
                return results
            elif result.status == _FAILED and isinstance(error := self._failure(result), Lost):
                raise error
            else:
                results.append(result)

    def _wait(self, deadline: float, write: bool = False) -> float:
        while not ready(self._pg.socket, time_left(deadline), write):
            pass
        self._pg.consume_input()
        return monotonic() + self._timeout

    def _failure(self, result: PGresult) -> Exception:
        def field(which: pq.DiagnosticField) -> str:
            return (result.error_field(which) or b"").decode(errors="replace")

        # Only the primary message: the detail may quote a job's arguments.
        code, reason = field(pq.DiagnosticField.SQLSTATE), field(pq.DiagnosticField.MESSAGE_PRIMARY)
        if code in ("40001", "40P01", "23505"):
            return Conflict(reason)
        # A server that has become read-only is left, in case its name now leads to a new primary.
        if code in ("", "25006") or field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR":
            return Lost(reason or "the server closed the connection")
        if code in ("42501", "42P01", "42P07", "3F000"):  # privileges, tables, schemas
            return self._address.unusable(reason)
        return StoreUnavailable(f"{self._address.description} failed: {reason}")

    def notifications(self) -> list[bytes]:
        """The payloads that have arrived."""
        try:
            self._pg.consume_input()
        except psycopg.OperationalError as error:
            raise Lost(str(error)) from None
        return [notification.extra for notification in iter(self._pg.notifies, None)]

    def fileno(self) -> int:
        try:
            return self._pg.socket
        except psycopg.OperationalError as error:
            raise Lost(str(error)) from None

    def close(self) -> None:
        self._connection.close()

"""A connection to MySQL or MariaDB. Statements sent together go as one multi-statement query."""

import ssl
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import pymysql
from pymysql.constants import CLIENT

from tarry._errors import StoreUnavailable, TooLarge
from tarry._stores.common.pool import ServerFull
from tarry._stores.common.url import URL
from tarry._stores.contract import RecordLocked
from tarry._stores.sql.mysql import session
from tarry._stores.sql.mysql.driver import PyMySQLConnection
from tarry._stores.sql.mysql.options import MySQLOptions
from tarry._stores.sql.mysql.tls import TLSMode
from tarry._stores.sql.mysql_text import fetch, render
from tarry._stores.sql.server.batches import split
from tarry._stores.sql.server.connection import (
    ABANDONED_AFTER,
    Conflict,
    ConnectionLost,
    NoAnswer,
    SQLConnection,
    time_left,
)
from tarry._stores.sql.statements import Names, Rows, Statement
from tarry._stores.timeouts import call_timeout

_CONFLICTS = (1062, 1213)  # a duplicate key, a deadlock
_LOCK_TIMEOUTS = (1205, 1969, 3024)
_SERVER_FULL = (1040, 1203, 1226)  # max_connections, max_user_connections, a limit of the account
_MISCONFIGURED = (
    1044, 1045, 1130, 1251, 1698, 2059,  # access and authentication
    1820, 1862, 3118, 4151,  # an expired password, a locked account
    1049, 1102, 1142, 1143, 1146,  # the database, tables and privileges
    1665,  # the binary log's format
    2026, 3159,  # TLS
)  # fmt: skip
_DISCONNECTED = (1053, 1158, 1159, 1160, 1161, 1184, 1927, 4031)  # shut down, killed, timed out
# After these it connects again, because the name may now lead to a new primary.
_READ_ONLY = (1290, 1792, 1836)
_PACKET = 1 << 20

# wait_timeout is the one limit on an idle transaction that both servers have.
_BEGIN = [f"SET wait_timeout = {ABANDONED_AFTER}", "BEGIN"]
_RESTORE_TIMEOUT = f"SET wait_timeout = {session.IDLE_TIMEOUT}"


class MySQLConnection(SQLConnection):
    def __init__(self, url: URL, options: MySQLOptions, names: Names, timeout: float) -> None:
        super().__init__()
        self._url, self._names, self._timeout = url, names, timeout
        try:
            context = options.tls.context() if options.tls.mode >= TLSMode.REQUIRED else None
        except OSError as error:
            raise url.error(f"its TLS files or ciphers cannot be loaded: {error}") from None
        try:
            self._connection: Any = PyMySQLConnection(
                **options.arguments,
                ssl=context,
                ssl_disabled=options.tls.mode is TLSMode.DISABLED,
                charset="utf8mb4",
                autocommit=None,  # set below; the driver trusts a flag that can be out of date
                client_flag=CLIENT.MULTI_STATEMENTS,
                connect_timeout=timeout,
                read_timeout=timeout,
                write_timeout=timeout,
            )
        except (pymysql.Error, OSError) as error:
            cause = getattr(error, "original_exception", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise url.error(cause) from None
            if error.args and error.args[0] in _SERVER_FULL:
                raise ServerFull(error.args[-1]) from None
            raise self._failure(error) from None
        except RuntimeError as error:  # the password needs a package that is missing
            raise url.error(error) from None
        try:
            self._set_up(options.arguments["database"], monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def _set_up(self, database: str, deadline: float) -> None:
        version = self._connection.get_server_info()
        if reason := session.refusal(version):
            raise self._url.error(reason)
        describe = "SELECT @@timestamp, DATABASE(), @@max_allowed_packet, @@version_comment"
        texts = [*session.settings_statements(version, self._timeout), describe, describe]
        *_, [(earlier, *_)], [(now, current, largest, comment)] = self._query(texts, deadline)
        self._largest: int = largest
        # A proxy or a setting can change the version in the server's handshake.
        if reason := session.refusal(f"{version} {comment}"):
            raise self._url.error(reason)
        # init_connect can also stop the session's clock, or select another database.
        if now == earlier:
            self._query(["SET timestamp = DEFAULT"], deadline)
        if current != database:
            self._query([f"USE `{database.replace('`', '``')}`"], deadline)

    def exchange(
        self, batch: Sequence[Statement], deadline: float, begin: bool = False, commit: bool = False
    ) -> list[Rows]:
        head = _BEGIN if begin else []
        texts = [*head, *(render(statement, self._names) for statement in batch)]
        if (size := max(map(len, texts), default=0)) >= self._largest - 100:
            raise TooLarge(
                f"a statement of {size} bytes is over max_allowed_packet ({self._largest}) at "
                f"{self._url.description}: raise that setting"
            )
        self.in_transaction |= begin
        answers: list[Rows] = []
        texts += ["COMMIT", _RESTORE_TIMEOUT] if commit else []
        for packet in split(texts, lambda text: len(text) + 1, min(_PACKET, self._largest - 100)):
            answers += self._query(packet, deadline)
            deadline = monotonic() + call_timeout(self._timeout)
        self.in_transaction &= not commit
        return answers[len(head) : len(head) + len(batch)]

    def rollback(self, deadline: float) -> None:
        if self.in_transaction:
            self._query(["ROLLBACK", "DO RELEASE_ALL_LOCKS()", _RESTORE_TIMEOUT], deadline)
            self.in_transaction = False

    def _query(self, texts: list[str], deadline: float) -> list[Rows]:
        connection = self._connection
        connection.set_timeout(time_left(deadline))
        try:
            cursor = connection.cursor()
            cursor.execute(";".join(texts))
            answers = [fetch(cursor)]
            while cursor.nextset():
                answers.append(fetch(cursor))
        except (pymysql.Error, OSError) as error:
            failure = self._failure(error)
            if isinstance(failure, ConnectionLost) and monotonic() >= deadline:
                raise NoAnswer from None
            raise failure from None
        return answers

    def _failure(self, error: Exception) -> Exception:
        code, reason = error.args if len(error.args) == 2 else (0, error)
        if code in _CONFLICTS:
            return Conflict(reason)
        if code in _LOCK_TIMEOUTS:
            return RecordLocked(f"{self._url.description}: another transaction holds a lock")
        if code in _MISCONFIGURED:
            return self._url.error(reason)
        if code < 1000 or 2000 <= code < 3000 or code in _DISCONNECTED or code in _READ_ONLY:
            return ConnectionLost(reason)
        if code == 1064:  # its message quotes the statement, and so perhaps a job's arguments
            reason = "it does not understand a statement"
        return StoreUnavailable(f"{self._url.description} failed: {reason}")

    def fileno(self) -> int:
        return int(self._connection.fileno())

    def _disconnect(self) -> None:
        with suppress(pymysql.Error):
            self._connection.set_timeout(0.1)
            self._connection.close()

"""A connection to MySQL or MariaDB. Statements sent together go as one multi-statement query."""

import math
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import pymysql
from pymysql.constants import CLIENT

from tarry._errors import StoreUnavailable, TooLarge
from tarry._stores.common.pool import ServerFull
from tarry._stores.sql.mysql_text import fetch, render
from tarry._stores.sql.server.address import Address
from tarry._stores.sql.server.batches import split
from tarry._stores.sql.server.link import ABANDONED_AFTER, Conflict, Link, Lost, Silent, time_left
from tarry._stores.sql.statements import Names, Rows, Statement

_CONFLICTS = (1062, 1213)  # a duplicate key, a deadlock
# Access, database, tables, privileges, authentication, binary log format, TLS
_HOPELESS = (1044, 1045, 1049, 1102, 1130, 1142, 1143, 1146, 1251, 1665, 1698, 2026, 2059, 3159)
# Shutting down, killed, timed out; or read-only, when its name may now lead to a new primary
_GONE = (1053, 1158, 1159, 1160, 1161, 1290, 1836, 1927, 4031)
_FULL = (1040, 1203, 1226)  # max_connections, max_user_connections, a limit of the account
_PACKET = 1 << 20
_OLDEST = {True: (10, 6), False: (8, 0, 1)}  # by whether it is MariaDB

# wait_timeout is the one limit on an idle transaction that both servers have.
_BEGIN = [f"SET wait_timeout = {ABANDONED_AFTER}", "BEGIN"]
_RELAX = "SET wait_timeout = 28800"


def too_old(version: str) -> str | None:
    """What is wrong with a server that reports `version`, if anything."""
    mariadb = "mariadb" in version.lower()
    numbers = tuple(map(int, re.findall(r"\d+", version.removeprefix("5.5.5-"))[:3]))
    if numbers >= _OLDEST[mariadb]:
        return None
    return f"its version is {version}; tarry needs MySQL 8 or MariaDB 10.6, or later"


class _Connection(pymysql.connections.Connection):
    def _create_ssl_ctx(self, sslp: object) -> ssl.SSLContext:
        if isinstance(sslp, ssl.SSLContext):
            return sslp
        # TLS is only preferred. PyMySQL would check nothing either, yet load every system
        # certificate first, which takes far longer than connecting.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class MySQLLink(Link):
    def __init__(
        self, address: Address, arguments: dict[str, Any], names: Names, timeout: float
    ) -> None:
        self._address, self._names, self._timeout = address, names, timeout
        try:
            self._connection: Any = _Connection(
                **arguments,
                charset="utf8mb4",
                autocommit=True,
                client_flag=CLIENT.MULTI_STATEMENTS,
                connect_timeout=timeout,
                read_timeout=timeout,
                write_timeout=timeout,
            )
        except (pymysql.Error, OSError) as error:
            cause = getattr(error, "original_exception", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise address.unusable(cause) from None
            if error.args and error.args[0] in _FULL:
                raise ServerFull(error.args[-1]) from None
            raise self._failure(error) from None
        except RuntimeError as error:  # the password needs a package that is missing
            raise address.unusable(error) from None
        try:
            self._set_up(encrypted="ssl" in arguments)
        except BaseException:
            self.close()
            raise

    def _set_up(self, encrypted: bool) -> None:
        version = self._connection.get_server_info()
        if reason := too_old(version):
            raise self._address.unusable(reason)
        if encrypted and not isinstance(self._connection._sock, ssl.SSLSocket):
            raise self._address.unusable("the server does not offer TLS")
        settings = {
            "sql_mode": "'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'",
            "sql_select_limit": 2**63 - 1,
            "innodb_lock_wait_timeout": math.ceil(self._timeout) + 1,
            "lock_wait_timeout": math.ceil(self._timeout) + 1,
            "net_read_timeout": ABANDONED_AFTER,
            "net_write_timeout": ABANDONED_AFTER,
        }
        # Each would otherwise stop looking up a long list of keys one by one.
        if "mariadb" in version.lower():
            settings["in_predicate_conversion_threshold"] = 0
        else:
            settings["range_optimizer_max_mem_size"] = 0
        texts = [
            f"SET {', '.join(f'{name} = {value}' for name, value in settings.items())}",
            "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",  # which locks no gaps
            "SELECT @@max_allowed_packet",
        ]
        self._largest: int = self._query(texts, monotonic() + self._timeout)[-1][0][0]

    def exchange(
        self, batch: Sequence[Statement], deadline: float, begin: bool = False, commit: bool = False
    ) -> list[Rows]:
        head = _BEGIN if begin else []
        texts = [*head, *(render(statement, self._names) for statement in batch)]
        if (size := max(map(len, texts), default=0)) >= self._largest - 100:
            raise TooLarge(
                f"a statement of {size} bytes is over max_allowed_packet ({self._largest}) at "
                f"{self._address.description}: raise that setting"
            )
        self.in_transaction |= begin
        answers: list[Rows] = []
        texts += ["COMMIT", _RELAX] if commit else []
        for packet in split(texts, lambda text: len(text) + 1, min(_PACKET, self._largest - 100)):
            answers += self._query(packet, deadline)
            deadline = monotonic() + self._timeout
        self.in_transaction &= not commit
        return answers[len(head) : len(head) + len(batch)]

    def rollback(self, deadline: float) -> None:
        if self.in_transaction:
            self._query(["ROLLBACK", "DO RELEASE_ALL_LOCKS()", _RELAX], deadline)
            self.in_transaction = False

    def _query(self, texts: list[str], deadline: float) -> list[Rows]:
        connection = self._connection
        # PyMySQL has no public way to change its timeouts.
        connection._read_timeout = connection._write_timeout = time_left(deadline)
        try:
            cursor = connection.cursor()
            cursor.execute(";".join(texts))
            answers = [fetch(cursor)]
            while cursor.nextset():
                answers.append(fetch(cursor))
        except (pymysql.Error, OSError) as error:
            failure = self._failure(error)
            if isinstance(failure, Lost) and monotonic() >= deadline:
                raise Silent from None
            raise failure from None
        return answers

    def _failure(self, error: Exception) -> Exception:
        code, reason = error.args if len(error.args) == 2 else (0, error)
        if code in _CONFLICTS:
            return Conflict(reason)
        if code in _HOPELESS:
            return self._address.unusable(reason)
        if code < 1000 or 2000 <= code < 3000 or code in _GONE:
            return Lost(reason)
        if code == 1064:  # its message quotes the statement, and so perhaps a job's arguments
            reason = "it does not understand a statement"
        return StoreUnavailable(f"{self._address.description} failed: {reason}")

    def fileno(self) -> int:
        return int(self._connection._sock.fileno())

    def close(self) -> None:
        with suppress(pymysql.Error):
            self._connection._write_timeout = 0.1
            self._connection.close()

"""The stores behind sqlite:/// and memory://."""

import os
import sqlite3
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from tarry._errors import ConfigError
from tarry._stores.common.notifier import Callback, Notifier
from tarry._stores.contract import Decide
from tarry._stores.sql.sqlite.database import Database
from tarry._stores.sql.sqlite.dialect import SQLiteDialect
from tarry._stores.sql.statements import Names, Program, Rows, Statement, run
from tarry._stores.sql.store import SQLStore

if sys.platform == "win32":
    from tarry._stores.sql.sqlite.datagrams import DatagramNotifier as HostNotifier
else:
    from tarry._stores.sql.sqlite.pipes import PipeNotifier as HostNotifier

T = TypeVar("T")


def parse(url: str) -> tuple[str | None, str]:
    """The absolute path (None for memory) and the `synchronous` level."""
    address, _, query = url.partition("://")[2].partition("?")
    if address and not address.startswith("/"):
        raise ConfigError(
            f"{url} lacks a slash: write sqlite:///relative/path or sqlite:////absolute/path"
        )
    synchronous = dict(parse_qsl(query.lower())).get("synchronous", "full")
    if synchronous not in ("full", "normal"):
        raise ConfigError(f"{url}: synchronous must be full or normal")
    path = address[1:]
    in_memory = path in ("", ":memory:")
    return None if in_memory else os.path.abspath(os.path.expanduser(path)), synchronous


class SQLiteStore(SQLStore):
    rewrites_rows = True

    def __init__(self, url: str, *, namespace: str, timeout: float, migrate: bool) -> None:
        self.path, synchronous = parse(url)
        names = Names(namespace, '"')
        self.dialect = SQLiteDialect(f"{names.prefix}schema")
        super().__init__(self.dialect, namespace, timeout, migrate)
        self.shared = self.path is not None
        self.description = f"sqlite:///{self.path}" if self.path else "memory://"
        self._database = Database(self.path, synchronous, timeout, self.description)
        self._expand = lru_cache(256)(lambda text: text.format_map(names))
        self._notifier: Notifier | HostNotifier = (
            HostNotifier(f"{os.path.realpath(self.path)}-wake", namespace)
            if self.path
            else Notifier()
        )

    def _run(self, program: Callable[[], Program[T]], connection: sqlite3.Connection) -> T:
        def execute(statement: Statement) -> Rows:
            method = connection.executemany if statement.many else connection.execute
            return method(self._expand(statement.sql), statement.params).fetchall()

        return run(program(), execute)

    def _query(self, program: Callable[[], Program[T]]) -> T:
        return self._database.read(lambda connection: self._run(program, connection))

    def _commit(self, program: Callable[[], Program[T]]) -> T:
        return self._database.write(lambda connection: self._run(program, connection))

    def now(self) -> float:
        return self.dialect.clock()

    def publish(self, channel: str, message: str = "") -> None:
        self._notifier.publish(channel, message)

    def listen(self, channel: str, callback: Callback) -> Callable[[], None]:
        return self._notifier.listen(channel, callback)

    def close(self) -> None:
        self._database.close()
        if isinstance(self._notifier, HostNotifier):
            self._notifier.close()


class MemoryStore(SQLiteStore):
    """Private to this object, and gone with it."""

    def __init__(self, url: str, *, namespace: str, timeout: float, migrate: bool) -> None:
        super().__init__("sqlite://", namespace=namespace, timeout=timeout, migrate=migrate)


class IsolatedStore(MemoryStore):
    """A test's store. It takes any `connection=`, and commits the job at once without it."""

    def __init__(self, namespace: str) -> None:
        super().__init__("memory://", namespace=namespace, timeout=10, migrate=True)

    def transact_on(self, connection: object, decide: Decide[T], **reads: Any) -> T:
        return self.transact(decide, **reads)

    async def atransact_on(self, connection: object, decide: Decide[T], **reads: Any) -> T:
        return self.transact(decide, **reads)

"""An adapter for each driver. Each gives plain tuples, however the caller has set it up.

A driver is imported only by its adapter, which exists only for a connection that it made.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from tarry._stores.sql import mysql_text
from tarry._stores.sql.borrowed import settings
from tarry._stores.sql.borrowed.settings import SessionSetting
from tarry._stores.sql.statements import Names, Program, Rows, Statement, numbered

T = TypeVar("T")


class Borrowed(ABC):
    dialect: str
    needs: tuple[SessionSetting, ...] = ()

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.overridden: dict[
            SessionSetting, Any
        ] = {}  # the caller's values of settings that must change

    @abstractmethod
    def autocommits(self) -> bool:
        """Whether tarry must commit a transaction that it begins now. The caller will not."""


class SyncBorrowed(Borrowed):
    @abstractmethod
    def execute(self, statement: Statement, names: Names) -> Rows: ...

    def run(self, program: Program[T], names: Names) -> T:
        """Run a program. Raise a statement's error inside it, so that it can undo its work."""
        try:
            statement = next(program)
            while True:
                try:
                    rows = self.execute(statement, names)
                except BaseException as error:
                    statement = program.throw(error)
                else:
                    statement = program.send(rows)
        except StopIteration as stop:
            result: T = stop.value
            return result


class AsyncBorrowed(Borrowed):
    @abstractmethod
    async def execute(self, statement: Statement, names: Names) -> Rows: ...

    async def run(self, program: Program[T], names: Names) -> T:
        try:
            statement = next(program)
            while True:
                try:
                    rows = await self.execute(statement, names)
                except BaseException as error:
                    statement = program.throw(error)
                else:
                    statement = program.send(rows)
        except StopIteration as stop:
            result: T = stop.value
            return result


class SQLite(SyncBorrowed):
    dialect = "sqlite"

    def autocommits(self) -> bool:
        mode = getattr(self.connection, "autocommit", -1)  # -1 leaves it to isolation_level
        return self.connection.isolation_level is None if mode == -1 else bool(mode)

    def execute(self, statement: Statement, names: Names) -> Rows:
        cursor, text_factory = self.connection.cursor(), self.connection.text_factory
        cursor.row_factory, self.connection.text_factory = None, str
        try:
            method = cursor.executemany if statement.many else cursor.execute
            method(statement.sql.format_map(names), statement.params)
            rows: Rows = cursor.fetchall()
            return rows
        finally:
            self.connection.text_factory = text_factory
            cursor.close()


class MySQL(SyncBorrowed):
    """PyMySQL or mysqlclient."""

    dialect = "mysql"
    needs = settings.MYSQL

    def __init__(self, connection: Any, package: str) -> None:
        super().__init__(connection)
        self._plain_cursor = sys.modules[f"{package}.cursors"].Cursor

    def autocommits(self) -> bool:
        return bool(self.connection.get_autocommit())

    def execute(self, statement: Statement, names: Names) -> Rows:
        with self.connection.cursor(self._plain_cursor) as cursor:
            cursor.execute(mysql_text.render(statement, names))
            return mysql_text.fetch(cursor)


_ELEMENTS: dict[str, Callable[[Any], Any]] = {
    "text": str, "float8": float, "int8": int, "bytea": bytes, "bool": bool,
}  # fmt: skip
# With standard_conforming_strings off, psycopg escapes the bytes in an array once too often.
_PSYCOPG_ELEMENTS = _ELEMENTS | {"bytea": lambda value: f"\\x{value.hex()}"}


def _postgres(
    statement: Statement, names: Names, convert: dict[str, Callable[[Any], Any]] = _ELEMENTS
) -> tuple[str, Sequence[Any]]:
    """The text with $1 and so on, and parameters whose arrays each hold one plain type."""
    text, elements = numbered(statement.sql.format_map(names))
    return text, [
        [None if item is None else convert[element](item) for item in value] if element else value
        for value, element in zip(statement.params, elements, strict=True)
    ]


def _idle(connection: Any) -> bool:
    return bool(connection.autocommit and connection.info.transaction_status == 0)


def _load(cursor: Any) -> Rows:
    """A psycopg cursor's rows, read with the default loaders instead of its connection's."""
    import psycopg.adapt

    context: Any = SimpleNamespace(adapters=psycopg.adapters, connection=cursor.connection)
    loader = psycopg.adapt.Transformer(context)
    loader.set_pgresult(cursor.pgresult)
    return loader.load_rows(0, cursor.pgresult.ntuples, tuple)


class Psycopg(SyncBorrowed):
    dialect = "postgres"
    needs = (settings.ARRAY_NULLS,)

    def autocommits(self) -> bool:
        return _idle(self.connection)

    def execute(self, statement: Statement, names: Names) -> Rows:
        import psycopg

        with psycopg.RawCursor(self.connection) as cursor:
            # Not prepared, because the server would keep a plan that it made for an empty table.
            cursor.execute(
                *_postgres(statement, names, _PSYCOPG_ELEMENTS), prepare=False, binary=True
            )
            if cursor.pgresult is None:  # pipeline mode delays results until they are asked for
                self.connection.execute("SELECT 1").fetchall()
            return _load(cursor)


class AsyncPsycopg(AsyncBorrowed):
    dialect = "postgres"
    needs = (settings.ARRAY_NULLS,)

    def autocommits(self) -> bool:
        return _idle(self.connection)

    async def execute(self, statement: Statement, names: Names) -> Rows:
        import psycopg

        async with psycopg.AsyncRawCursor(self.connection) as cursor:
            await cursor.execute(
                *_postgres(statement, names, _PSYCOPG_ELEMENTS), prepare=False, binary=True
            )
            if cursor.pgresult is None:
                await (await self.connection.execute("SELECT 1")).fetchall()
            return _load(cursor)


class Psycopg2(SyncBorrowed):
    dialect = "postgres"
    needs = (settings.ARRAY_NULLS, settings.FLOAT_DIGITS)

    def autocommits(self) -> bool:
        return _idle(self.connection)

    def execute(self, statement: Statement, names: Names) -> Rows:
        extensions, binary = sys.modules["psycopg2.extensions"], sys.modules["psycopg2"].BINARY
        text, params = _postgres(statement, names)
        with self.connection.cursor(cursor_factory=extensions.cursor) as cursor:
            for name in ("UNICODE", "FLOAT", "INTEGER", "LONGINTEGER", "BOOLEAN"):
                extensions.register_type(getattr(extensions, name), cursor)
            extensions.register_type(binary, cursor)
            if params:
                text = re.sub(r"\$\d+", "%s", text.replace("%", "%%"))
            cursor.execute(text, params or None)
            rows = cursor.fetchall() if cursor.description else ()
        return [[bytes(v) if isinstance(v, memoryview) else v for v in row] for row in rows]


class Asyncpg(AsyncBorrowed):
    dialect = "postgres"

    def autocommits(self) -> bool:
        return not self.connection.is_in_transaction()

    async def execute(self, statement: Statement, names: Names) -> Rows:
        text, params = _postgres(statement, names)
        return [tuple(record) for record in await self.connection.fetch(text, *params)]

"""An application's own connection, of every supported type, behind one synchronous face.

Each is set up awkwardly, with rows that are not tuples and values that are not the usual types.
"""

import asyncio
import importlib
import inspect
import sqlite3
from decimal import Decimal

import aiosqlite
import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pymysql
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from psycopg.types.numeric import NumericBinaryLoader
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async

SYNC = {
    "sqlite": ["sqlite3"],
    "postgres": ["psycopg", "psycopg2"],
    "mysql": ["pymysql", "mysqldb"],
}
ASYNC = {"sqlite": ["aiosqlite"], "postgres": ["psycopg_async", "asyncpg"], "mysql": []}


def types(family):
    return [
        *SYNC[family],
        *ASYNC[family],
        *(f"{how} {d}" for d in SYNC[family] for how in ("Connection", "Session")),
        f"scoped_session {SYNC[family][0]}",
        *(f"{how} {d}" for d in ASYNC[family] for how in ("AsyncConnection", "AsyncSession")),
    ]


def mysqlclient():
    how = "apt-get install libmariadb-dev pkg-config, then pip install mysqlclient"
    return pytest.importorskip("MySQLdb", reason=f"mysqlclient is missing: {how}")


class Caller:
    def __init__(self, name, url, autocommit=False):
        self.how, _, self.driver = name.rpartition(" ")
        if self.driver == "mysqldb":
            mysqlclient()
        self.is_async = any(self.driver in names for names in ASYNC.values())
        self.autocommit = autocommit
        self.engine = None
        self._runner = asyncio.Runner()
        self.connection = self.wait(self._wrapped(url) if self.how else self._plain(url))
        if self.driver == "aiosqlite" and not self.how:
            self.connection.row_factory = sqlite3.Row
        self._begin()

    def wait(self, value):
        async def result():
            return await value

        return self._runner.run(result()) if inspect.isawaitable(value) else value

    def _plain(self, url):
        parts, autocommit = sqlalchemy.make_url(url), self.autocommit
        mysql = {"host": parts.host, "port": parts.port, "user": parts.username}
        mysql |= {"database": parts.database, "autocommit": autocommit}
        level = None if autocommit else ""
        match self.driver:
            case "sqlite3":
                connection = sqlite3.connect(
                    parts.database, timeout=30, isolation_level=level, check_same_thread=False
                )
                connection.row_factory, connection.text_factory = lambda *_: "a row", bytes
            case "aiosqlite":
                connection = aiosqlite.connect(parts.database, isolation_level=level)
            case "psycopg":
                options = {"row_factory": dict_row, "cursor_factory": psycopg.ClientCursor}
                connection = psycopg.connect(url, autocommit=autocommit, **options)
                connection.adapters.register_loader("float8", NumericBinaryLoader)
            case "psycopg_async":
                connection = psycopg.AsyncConnection.connect(
                    url, autocommit=autocommit, row_factory=dict_row
                )
            case "psycopg2":
                connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
                connection.autocommit = autocommit
                exact = psycopg2.extensions.new_type((701,), "EXACT", lambda v, _: v and Decimal(v))
                psycopg2.extensions.register_type(exact, connection)
            case "asyncpg":
                connection = asyncpg.connect(url, statement_cache_size=0)
            case "pymysql":
                connection = pymysql.connect(
                    **mysql,
                    cursorclass=pymysql.cursors.DictCursor,
                    conv=pymysql.converters.encoders,
                    sql_mode="ANSI,NO_BACKSLASH_ESCAPES",
                    ssl_disabled=True,
                )
            case "mysqldb":
                connection = mysqlclient().connect(
                    **mysql,
                    cursorclass=importlib.import_module("MySQLdb.cursors").DictCursor,
                    charset="latin1",
                )
        return connection

    def _wrapped(self, url):
        url = url.replace("://", f"+{self.driver.replace('sqlite3', 'pysqlite')}://")
        options = {"isolation_level": "AUTOCOMMIT"} if self.autocommit else {}
        if self.is_async:
            self.engine = sqlalchemy_async.create_async_engine(url, **options)
        else:
            self.engine = sqlalchemy.create_engine(url, **options)
        match self.how:
            case "Session":
                return orm.Session(self.engine)
            case "scoped_session":
                return orm.scoped_session(orm.sessionmaker(self.engine))
            case "AsyncSession":
                return sqlalchemy_async.AsyncSession(self.engine)
        return self.engine.connect()

    def _begin(self):
        if self.driver == "asyncpg" and not self.how and not self.autocommit:
            self.sql("BEGIN")

    def sql(self, text):
        if self.how:
            self.wait(self.connection.execute(sqlalchemy.text(text)))
        elif self.is_async:
            self.wait(self.connection.execute(text))
        else:
            self.connection.cursor().execute(text)

    def transact(self, store, decide, **asked):
        method = store.atransact_on if self.is_async else store.transact_on
        return self.wait(method(self.connection, decide, **asked))

    def end(self, how):
        if hasattr(self.connection, how):
            self.wait(getattr(self.connection, how)())
        else:
            self.sql(how)
            self._begin()

    def close(self):
        self.wait(self.connection.close())
        if self.engine:
            self.wait(self.engine.dispose())
        self._runner.close()

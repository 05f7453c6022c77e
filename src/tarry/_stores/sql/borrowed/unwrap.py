"""Finding the driver's own connection in what was passed as `connection=`, and its adapter."""

import sys
from typing import Any

from tarry._errors import ConfigError
from tarry._stores.sql.borrowed import drivers
from tarry._stores.sql.borrowed.drivers import AsyncBorrowed, Borrowed, SyncBorrowed

_SESSIONS = ("sqlalchemy.orm", "Session", "scoped_session")
_ASYNC_SESSIONS = ("sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session")
_ASYNC_CONNECTION = ("sqlalchemy.ext.asyncio", "AsyncConnection")
_AIOSQLITE = ("aiosqlite", "Connection")
_CONNECTION = ("sqlalchemy.engine", "Connection")
_DJANGO = ("django.db.backends.base.base", "BaseDatabaseWrapper")
_DJANGO_PROXY = ("django.utils.connection", "ConnectionProxy")


def _is(value: object, *kinds: tuple[str, ...]) -> bool:
    """Like `isinstance`, but it does not import the modules of the classes."""
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ()))
        for module, *names in kinds
        for name in names
    )


def _adapter(connection: Any) -> Borrowed | None:
    if _is(connection, ("sqlite3", "Connection")):
        return drivers.SQLite(connection)
    if _is(connection, ("psycopg", "Connection")):
        return drivers.Psycopg(connection)
    if _is(connection, ("psycopg", "AsyncConnection")):
        return drivers.AsyncPsycopg(connection)
    if _is(connection, ("psycopg2.extensions", "connection")):
        return drivers.Psycopg2(connection)
    if _is(connection, ("asyncpg", "Connection"), ("asyncpg.pool", "PoolConnectionProxy")):
        return drivers.Asyncpg(connection)
    for package in ("pymysql", "MySQLdb"):
        if _is(connection, (f"{package}.connections", "Connection")):
            return drivers.MySQL(connection, package)
    return None


def unwrap(given: Any) -> SyncBorrowed:
    connection = given.connection() if _is(given, _SESSIONS) else given
    if _is(connection, _CONNECTION):
        if not connection.in_transaction():
            connection.begin()  # otherwise SQLAlchemy's commit() would do nothing
        connection = connection.connection.driver_connection
    elif _is(connection, _DJANGO, _DJANGO_PROXY) and hasattr(connection, "ensure_connection"):
        connection.validate_no_broken_transaction()
        connection.ensure_connection()
        connection = connection.connection
    adapter = _adapter(connection)
    if isinstance(adapter, SyncBorrowed):
        return adapter
    if adapter or _is(connection, _ASYNC_SESSIONS, _ASYNC_CONNECTION, _AIOSQLITE):
        raise ConfigError(
            f"connection= is async ({_name(connection)}): await the async form of this method, "
            "such as aenqueue"
        )
    raise _unknown(connection)


async def aunwrap(given: Any) -> AsyncBorrowed | Any:
    """An adapter, or an aiosqlite connection, which runs a sync one on its own thread."""
    connection = await given.connection() if _is(given, _ASYNC_SESSIONS) else given
    if _is(connection, _ASYNC_CONNECTION):
        # With asyncpg, only a statement starts the transaction.
        await connection.exec_driver_sql("SELECT 1")
        connection = (await connection.get_raw_connection()).driver_connection
    if _is(connection, _AIOSQLITE):
        return connection
    adapter = _adapter(connection)
    if isinstance(adapter, AsyncBorrowed):
        return adapter
    if adapter or _is(connection, _SESSIONS, _CONNECTION, _DJANGO, _DJANGO_PROXY):
        raise ConfigError(
            f"connection= is sync ({_name(connection)}): call the sync form of this method, "
            "such as enqueue"
        )
    raise _unknown(connection)


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _unknown(value: object) -> ConfigError:
    return ConfigError(
        f"connection= cannot be a {_name(value)}. Pass the connection that holds your transaction: "
        "sqlite3, aiosqlite, psycopg, psycopg2, asyncpg, PyMySQL or mysqlclient, a SQLAlchemy "
        "Connection or Session over one of those, or django.db.connection"
    )

"""The application's own tables, in the store's database. With no key, duplicates show."""

import contextlib
import sqlite3
from urllib.parse import urlsplit

from tests.chaos.settings import TIMEOUT

TABLES = {"effects": ("job", "run"), "bookings": ("request",)}


class DatabaseDown(Exception):
    pass


class Database:
    """One connection, opened again after any error."""

    def __init__(self, url):
        self._url, self._connection = url, None
        if url.startswith("sqlite"):
            self._driver = sqlite3
        elif url.startswith("postgres"):
            import psycopg

            self._driver = psycopg
        else:
            import pymysql

            self._driver = pymysql

    def _connect(self):
        if self._driver is sqlite3:
            return sqlite3.connect(self._url.removeprefix("sqlite:///"), timeout=5 * TIMEOUT)
        if self._url.startswith("postgres"):
            return self._driver.connect(self._url, prepare_threshold=None)  # for PgBouncer
        at = urlsplit(self._url)
        return self._driver.connect(
            host=at.hostname, port=at.port, user="root", database=at.path[1:], ssl_disabled=True
        )

    @contextlib.contextmanager
    def transaction(self):
        try:
            self._connection = self._connection or self._connect()
            yield self._connection
            self._connection.commit()
        except BaseException as error:
            self.close()
            if self._is_outage(error):
                raise DatabaseDown(str(error)) from error
            raise

    def _is_outage(self, error):
        if isinstance(error, self._driver.InternalError):  # PostgreSQL, at a file size limit
            return "File too large" in str(error)
        return isinstance(error, (self._driver.OperationalError, self._driver.InterfaceError))

    def insert(self, table, *values):
        marks = ", ".join(["?" if self._driver is sqlite3 else "%s"] * len(values))
        self._connection.cursor().execute(f"INSERT INTO {table} VALUES ({marks})", values)

    def create(self):
        with self.transaction() as connection:
            for table, columns in TABLES.items():
                typed = ", ".join(f"{column} VARCHAR(64)" for column in columns)
                connection.cursor().execute(f"CREATE TABLE {table} ({typed})")

    def rows(self, table):
        with self.transaction() as connection:
            cursor = connection.cursor()
            cursor.execute(f"SELECT * FROM {table}")
            return [dict(zip(TABLES[table], row, strict=True)) for row in cursor.fetchall()]

    def close(self):
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(self._driver.Error):
                connection.close()

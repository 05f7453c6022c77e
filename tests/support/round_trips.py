"""Counting what the calling thread asks of a store. Notifications go on another thread."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

from tarry._stores.redis.client import RedisClient
from tarry._stores.sql.mysql.connection import MySQLConnection
from tarry._stores.sql.postgres.connection import PostgresConnection
from tarry._stores.sql.sqlite.database import Database

_SENDERS = {
    PostgresConnection: "_round_trip",
    MySQLConnection: "_query",
    RedisClient: "_request",
    Database: "_use",  # SQLite has no server, so its transactions are counted
}


@contextlib.contextmanager
def round_trips():
    counted, thread = SimpleNamespace(count=0), threading.current_thread()

    def counting(send):
        def method(*args, **kwargs):
            counted.count += threading.current_thread() is thread
            return send(*args, **kwargs)

        return method

    with contextlib.ExitStack() as stack:
        for owner, name in _SENDERS.items():
            stack.enter_context(mock.patch.object(owner, name, counting(getattr(owner, name))))
        yield counted

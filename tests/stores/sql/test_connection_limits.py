"""A server that has no room for another connection."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pymysql
import pytest

from tarry._errors import StoreUnavailable
from tarry._stores import open_store
from tarry._stores.sql.server.connection import ConnectionLost
from tests.stores.contract.helpers import in_threads, increment
from tests.support.waiting import until


def opened(url, namespace, timeout=30):
    return contextlib.closing(open_store(url, namespace=namespace, timeout=timeout))


def check_waits_for_room(url, namespace, take_all_room=lambda: None):
    with ThreadPoolExecutor(1) as background, opened(url, namespace) as late:
        with opened(url, namespace) as store:
            store.migrate()
            take_all_room()
            in_threads(8, lambda _: [increment(store) for _ in range(10)])
            with (
                opened(url, namespace, timeout=1) as hasty,
                pytest.raises(StoreUnavailable, match="no room for another connection"),
            ):
                hasty.now()
            waiting = background.submit(increment, late)
            until(lambda: late._pool.starved)
        assert waiting.result() == 81


@pytest.fixture
def one_connection(kind, backend, url, namespace):
    """The URL of a user who may have only one connection."""
    if kind == "postgres":
        backend.sql(f"CREATE USER {namespace} PASSWORD 'x' CONNECTION LIMIT 1")
        backend.sql(f"CREATE SCHEMA AUTHORIZATION {namespace}")  # first in the user's search_path
    else:
        user = f"{namespace}@'127.0.0.1'"
        backend.sql(f"CREATE USER {user} IDENTIFIED BY 'x' WITH MAX_USER_CONNECTIONS 1")
        backend.sql(f"GRANT ALL ON tarry.* TO {user}")
    return f"{url.partition('://')[0]}://{namespace}:x@{url.partition('@')[2]}"


@pytest.mark.stores("postgres", "mysql")
def test_calls_wait_at_the_limit_of_the_user(one_connection, namespace):
    check_waits_for_room(one_connection, namespace)


@pytest.mark.stores("postgres", "pgbouncer", "mysql")
@pytest.mark.private_server("max_connections=12")
def test_calls_wait_at_the_limit_of_the_server(kind, backend, url, namespace):
    def connect():
        if kind == "mysql":
            return pymysql.connect(
                host="127.0.0.1", port=backend.port, user="root", ssl_disabled=True
            )
        return psycopg.connect(url)

    def take_all_room():
        with contextlib.suppress(psycopg.OperationalError, pymysql.OperationalError):
            while True:
                others.enter_context(connect())

    if kind == "pgbouncer":
        config = backend.path / "pgbouncer.ini"
        config.write_text(config.read_text() + "max_client_conn = 3\n")
        backend.kill()
        backend.start()
    with contextlib.ExitStack() as others:
        check_waits_for_room(f"{url}?pool_size=4", namespace, take_all_room)


@pytest.mark.stores("postgres", "mysql")
def test_calls_wait_when_a_refusal_gives_no_known_reason(store, monkeypatch):
    def refuse():
        refusals.append(None)
        raise ConnectionLost("FATAL: désolé, trop de clients sont déjà connectés")

    refusals = []
    store.migrate()
    held = store._pool.take(time.monotonic() + 30)
    monkeypatch.setattr(store._pool, "_new_connection", refuse)
    with ThreadPoolExecutor(1) as background:
        waiting = background.submit(increment, store)
        until(lambda: refusals and not store._pool._connecting)
        store._pool.give(held)
        assert waiting.result() == 1


@pytest.mark.stores("postgres")
def test_the_listener_gives_up_the_last_connection_to_a_caller(one_connection, namespace):
    received = []
    with opened(one_connection, namespace) as store:
        store.listen("news", received.append)
        until(lambda: "" in received)
        assert increment(store) == 1

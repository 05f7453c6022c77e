"""Defaults of the server, the role or a caller's session must not change what tarry does."""

import contextlib
import time

import pymysql
import pytest

from tarry._errors import ConfigError, StoreUnavailable
from tarry._stores import open_store
from tarry._stores.contract import State
from tarry._stores.sql.statements import Statement, only
from tests.stores.contract.helpers import (
    FUTURE,
    NAMES,
    add,
    claim,
    finish,
    get,
    increment,
    job_id,
    job_ids,
    new,
    put,
    row,
)
from tests.stores.sql import callers
from tests.support import backends
from tests.support.backends.mysql import is_oracle

EVERY_BYTE = bytes(range(256))


def opened(url, namespace, **options):
    return contextlib.closing(open_store(url, namespace=namespace, **options))


def ask(store, sql):
    return store._query(lambda: only(Statement(sql)))[0][0]


def works(url, plain_url, namespace, slow_statement):
    """Use a store at `url`, and check through `plain_url` what it committed."""
    with opened(url, namespace) as store, opened(plain_url, namespace, timeout=3) as other:
        store.migrate()
        store.insert([new(1, payload=EVERY_BYTE, task="ก's\\", owner=None)])
        assert get(other, 1).payload == EVERY_BYTE
        assert (get(other, 1).task, get(other, 1).owner) == ("ก's\\", None)
        store.insert([new(n) for n in range(1, 61)])
        store.insert([new(99, at=FUTURE + 0.125)])
        assert other.count() == {"q": {State.READY: 60, State.SCHEDULED: 1}}
        assert get(store, 99).due == FUTURE + 0.125
        assert abs(store.now() - time.time()) < 600

        assert claim(store, 50) == list(range(1, 51))
        assert finish(store, *range(1, 51), keep=0.0) == []
        store.insert([new(61)])  # a single statement, after a transaction
        assert other.count()["q"] == {State.READY: 11, State.SCHEDULED: 1, State.SUCCEEDED: 50}
        put(store, dict.fromkeys(NAMES, b""))
        assert store.read(NAMES) == other.read(NAMES) == dict.fromkeys(NAMES, b"")
        assert [increment(store), increment(other), increment(store)] == [1, 2, 3]
        store.purge(100, 0)
        assert State.SUCCEEDED not in other.count()["q"]
        assert ask(store, slow_statement) == 0


MARIADB_ONLY = [
    "SET sql_mode = 'ORACLE,EMPTY_STRING_IS_NULL'",
    "SET max_statement_time = 0.05",
]
MYSQL_ONLY = ["SET max_execution_time = 50"]
EITHER = [
    "SET autocommit = 0",
    "SET completion_type = CHAIN",
    "SET completion_type = 2",  # RELEASE
    "START TRANSACTION",
    "SET sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH'",
    "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    "SET sql_select_limit = 1",
    "SET sql_safe_updates = 1, max_join_size = 1",
    "SET NAMES latin1",
    "SET time_zone = '+13:00', timestamp = 1000000000",
    "SET default_storage_engine = MyISAM",
    "SET auto_increment_increment = 7, auto_increment_offset = 3, sql_auto_is_null = 1",
    "SET unique_checks = 0, foreign_key_checks = 0",
    "USE information_schema",
]


@pytest.mark.slow
@pytest.mark.stores("mysql")
@pytest.mark.xdist_group("mysql-defaults")
class TestMySQL:
    """On one server of their own, because each test changes a global setting."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with backends.backend("mysql", "log-bin=log", "server-id=1") as server:
            server.sql("CREATE USER app@'127.0.0.1'")  # init_connect does not apply to root
            server.sql("GRANT ALL ON tarry.* TO app@'127.0.0.1'")
            yield server

    @pytest.fixture
    def with_global(self, kind, server):
        with contextlib.ExitStack() as undo:

            def with_global(name, value):
                [(before,)] = server.sql(f"SELECT @@global.{name}")
                server.sql(f"SET GLOBAL {name} = %s", [value])
                undo.callback(server.sql, f"SET GLOBAL {name} = %s", [before])
                return server.url.replace("root@", "app@")

            yield with_global

    @pytest.mark.parametrize("statement", EITHER + (MYSQL_ONLY if is_oracle() else MARIADB_ONLY))
    def test_init_connect_changes_nothing(self, server, with_global, namespace, statement):
        url = with_global("init_connect", statement)
        works(url, server.url, namespace, "SELECT SLEEP(0.06)")

    @pytest.mark.parametrize(
        ("name", "value"),
        [("autocommit", 0), ("completion_type", "CHAIN"), ("binlog_format", "MIXED")]
        + ([("sql_require_primary_key", 1)] if is_oracle() else []),
    )
    def test_a_global_default_changes_nothing(self, server, with_global, namespace, name, value):
        works(with_global(name, value), server.url, namespace, "SELECT 0")

    @pytest.mark.parametrize(
        ("name", "value", "error", "words"),
        [
            ("binlog_format", "STATEMENT", ConfigError, "BINLOG_FORMAT"),
            ("read_only", 1, StoreUnavailable, "read-only"),
            ("init_connect", "SET SESSION TRANSACTION READ ONLY", StoreUnavailable, "READ ONLY"),
        ],
    )
    def test_a_default_that_forbids_writes_is_named(
        self, server, with_global, namespace, name, value, error, words
    ):
        with opened(server.url, namespace) as owner:
            owner.migrate()
            with opened(with_global(name, value), namespace) as store:
                with pytest.raises(error, match=words):
                    store.insert([new(1)])
                assert store.count() == {}


@pytest.mark.stores("mysql")
def test_tidb_is_refused_by_name(store, monkeypatch):
    greeting = "8.0.11-TiDB-v7.5.1"
    monkeypatch.setattr("pymysql.connections.Connection.get_server_info", lambda _: greeting)
    with pytest.raises(ConfigError, match="it is TiDB"):
        store.now()


@pytest.fixture
def role(kind, backend, url, namespace):
    """A function that gives the URL of a new PostgreSQL role with the given defaults."""

    def role(*settings):
        backend.sql(f"CREATE USER {namespace} SUPERUSER PASSWORD 'x'")
        for setting in settings:
            backend.sql(f"ALTER ROLE {namespace} SET {setting}")
        return url.replace("postgres@", f"{namespace}:x@")

    return role


POSTGRES = [
    "default_transaction_isolation=serializable",
    "statement_timeout=200",
    "lock_timeout=1",
    "idle_in_transaction_session_timeout=200",
    "bytea_output=escape",
    "extra_float_digits=-15",
    "client_encoding=LATIN1",
    "standard_conforming_strings=off",
    "array_nulls=off",
    "DateStyle=German",
    "TimeZone=UTC+13",
    "transform_null_equals=on",
    "quote_all_identifiers=on",
    "synchronous_commit=off",
]
SLEEP = "SELECT 0 FROM pg_sleep(0.25)"


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("setting", POSTGRES)
def test_a_default_of_the_role_changes_nothing(role, url, namespace, setting):
    own = role("{} = '{}'".format(*setting.split("=")))
    works(own, url, namespace, SLEEP if setting.startswith("statement") else "SELECT 0")


@pytest.mark.stores("postgres", "pgbouncer")
@pytest.mark.private_server(*POSTGRES)
def test_defaults_of_the_server_change_nothing(url, namespace):
    works(url, url, namespace, SLEEP)
    for query, mode in [("", "local"), ("?synchronous_commit=off", "off")]:
        with opened(url + query, namespace) as store:
            assert ask(store, "SHOW synchronous_commit") == mode
            assert ask(store, "SHOW transaction_isolation") == "read committed"


@pytest.mark.stores("postgres")
def test_a_stricter_commit_mode_is_kept(role, namespace):
    with opened(role("synchronous_commit = remote_apply"), namespace) as store:
        assert ask(store, "SHOW synchronous_commit") == "remote_apply"


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(
    ("setting", "error", "words"),
    [
        ("default_transaction_read_only = on", StoreUnavailable, "read-only"),
        ("search_path = absent", ConfigError, "schema"),
        ("search_path = pg_temp, public", ConfigError, "pg_temp"),
    ],
)
def test_a_default_that_forbids_lasting_writes_is_named(role, namespace, setting, error, words):
    with opened(role(setting), namespace) as store, pytest.raises(error, match=words):
        store.insert([new(1)])


def caller_works(store, url, driver, autocommit, statement, read):
    """Write through a caller's connection after `statement`. `read` must stay the same."""
    add(store, row(1, State.SCHEDULED, due=FUTURE + 0.123456), row(2), row(3))
    added = row(4, State.SCHEDULED, task="it's\\", payload=EVERY_BYTE, due=FUTURE + 0.1)
    stored = store.get(job_ids(1, 2, 3))

    def decide(tx):
        assert tx.jobs == stored
        assert abs(tx.now - time.time()) < 600
        tx.save(tx.jobs[job_id(1)])
        tx.remove(tx.jobs[job_id(2)])
        tx.add(added)
        tx.put("new", b"")

    def setting():
        kind = {"cursor": pymysql.cursors.Cursor} if driver == "pymysql" else {}
        cursor = caller.connection.cursor(**kind)
        cursor.execute(read)
        return cursor.fetchall()

    with contextlib.closing(callers.Caller(driver, url, autocommit=autocommit)) as caller:
        caller.sql(statement)
        before = setting()
        caller.transact(store, decide, jobs=job_ids(1, 2, 3, 4), records=["new"])
        assert setting() == before
        with pytest.raises(ZeroDivisionError):
            caller.transact(store, lambda _: 1 / 0)
        assert setting() == before
        caller.transact(store, lambda tx: tx.add(row(5)))
        if not autocommit:
            caller.end("commit")
        assert (get(store, 1), get(store, 2), get(store, 4)) == (stored[job_id(1)], None, added)
        assert store.read(["new"]) == {"new": b""}
        assert claim(store) == [3, 5]


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(("driver", "autocommit"), [("psycopg", False), ("psycopg2", True)])
@pytest.mark.parametrize(
    "setting",
    [
        "extra_float_digits=0",
        "extra_float_digits=-15",
        "array_nulls=off",
        "bytea_output=escape",
        "standard_conforming_strings=off",
        "search_path=absent",
    ],
)
def test_a_postgresql_callers_setting_changes_nothing(store, url, driver, autocommit, setting):
    read = f"SHOW {setting.partition('=')[0]}"
    caller_works(store, url, driver, autocommit, f"SET {setting}", read)


@pytest.mark.stores("mysql")
@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize(
    "setting",
    [
        "completion_type=CHAIN",
        "completion_type=2",
        "sql_select_limit=1",
        "sql_safe_updates=1",
        "sql_big_selects=0, max_join_size=1",
        "unique_checks=0",
        "character_set_results=latin1",
        "character_set_results=NULL",
        "character_set_connection=binary",
        "character_set_connection=latin1",
        *([] if is_oracle() else ["sql_mode='ORACLE,EMPTY_STRING_IS_NULL'"]),
    ],
)
def test_a_mysql_callers_setting_changes_nothing(store, url, autocommit, setting):
    read = f"SELECT @@{setting.partition('=')[0]}"
    caller_works(store, url, "pymysql", autocommit, f"SET {setting}", read)

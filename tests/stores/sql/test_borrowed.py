"""Transactions on the caller's own connection."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pymysql
import pytest
import sqlalchemy

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.contract import State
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
from tests.support.waiting import until

EVERY_BYTE = bytes(range(256))
SERVERS = ("postgres", "mysql")


@pytest.fixture
def connect(kind, url):
    with contextlib.ExitStack() as stack:

        def connect(name=None, url=url, **options):
            name = name or callers.SYNC[kind.replace("pgbouncer", "postgres")][0]
            return stack.enter_context(contextlib.closing(callers.Caller(name, url, **options)))

        yield connect


@pytest.fixture
def elsewhere(kind, backend, url, tmp_path):
    """Another database of the same kind, on the same server."""
    if kind == "sqlite":
        return f"sqlite:///{tmp_path}/other.db"
    return url.rpartition("/")[0] + ("/template1" if kind == "postgres" else "/mysql")


def enqueue(number, state=State.READY):
    return lambda tx: tx.add(row(number, state))


class EveryType:
    @pytest.mark.parametrize("end", ["commit", "rollback"])
    def test_every_kind_of_write_shares_the_fate_of_the_transaction(
        self, store, connect, name, end
    ):
        add(
            store,
            row(1, State.RUNNING, metadata=EVERY_BYTE),
            row(2, State.WAITING, wait_queue="g"),
            row(3),
        )
        put(store, dict.fromkeys(NAMES, EVERY_BYTE) | {"old": b""}, FUTURE + 0.125)
        added = row(4, State.SCHEDULED, task="ก's", payload=EVERY_BYTE * 9, due=FUTURE + 0.1)

        def state():
            return store.get(job_ids(1, 2, 3, 4)), store.scan("", 100), store.count()

        def decide(tx):
            assert tx.jobs == {id: before[0][id] for id in job_ids(1, 3)}
            assert tx.records == dict.fromkeys(NAMES, EVERY_BYTE)
            assert {type(value) for value in tx.records.values()} == {bytes}
            job = tx.jobs[job_id(1)]
            job.state, job.result, job.due = State.SUCCEEDED, EVERY_BYTE, tx.now + 0.5
            tx.save(job)
            tx.remove(tx.jobs[job_id(3)])
            tx.add(added)
            tx.unblock("g", 1)
            tx.put("new", EVERY_BYTE)
            tx.delete("old")
            return "decided"

        before, caller = state(), connect(name)
        asked = {"jobs": job_ids(1, 3, 4), "records": [*NAMES, "new", "absent"]}
        assert caller.transact(store, decide, **asked) == "decided"
        assert state() == before
        caller.end(end)
        if end == "rollback":
            assert state() == before
            return
        assert (get(store, 1).result, get(store, 3), get(store, 4)) == (EVERY_BYTE, None, added)
        assert store.read(["new", "old", "absent"]) == {"new": EVERY_BYTE}
        assert store.count() == {"q": {State.SUCCEEDED: 1, State.READY: 1, State.SCHEDULED: 1}}

    def test_with_autocommit_a_step_commits_whole_or_not_at_all(self, store, connect, name):
        caller = connect(name, autocommit=True)
        caller.transact(store, enqueue(1))

        def half(tx):
            tx.remove(tx.jobs[job_id(1)])
            tx.add(row(2))

        assert get(store, 1)
        add(store, row(2))
        with pytest.raises(Exception, match=r"(?i)unique|duplicate") as raised:
            caller.transact(store, half, jobs=job_ids(1))
        assert not type(raised.value).__module__.startswith("tarry")
        caller.transact(store, enqueue(3))
        assert claim(store) == [1, 2, 3]

    def test_a_connection_to_another_database_is_refused_unharmed(
        self, store, connect, name, elsewhere
    ):
        caller = connect(name, elsewhere)
        caller.sql("CREATE TEMPORARY TABLE visits (n INTEGER)")
        with pytest.raises(ConfigError, match="store's own database"):
            caller.transact(store, enqueue(1))
        caller.sql("INSERT INTO visits VALUES (1)")
        assert store.count() == {}

    def test_the_wrong_twin_says_which_to_call(self, store, connect, name):
        caller = connect(name)
        wrong = store.transact_on if caller.is_async else store.atransact_on
        with pytest.raises(ConfigError, match="is async" if caller.is_async else "is sync"):
            caller.wait(wrong(caller.connection, enqueue(1)))


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("name", callers.types("sqlite"))
class TestSQLite(EveryType):
    pass


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("name", callers.types("postgres"))
class TestPostgres(EveryType):
    pass


@pytest.mark.stores("mysql")
@pytest.mark.parametrize("name", callers.types("mysql"))
class TestMySQL(EveryType):
    pass


DJANGO = """
import sys, django, sqlalchemy
from django.conf import settings
from tarry._stores import open_store
from tests.stores.contract.helpers import row

url, namespace = sys.argv[1:]
parts = sqlalchemy.make_url(url)
engine = "django.db.backends." + parts.drivername.replace("sqlite", "sqlite3")
place = {"NAME": parts.database, "HOST": parts.host, "PORT": parts.port, "USER": parts.username}
settings.configure(DATABASES={"default": {"ENGINE": engine, **place}})
from django.db import connection, connections, transaction

store = open_store(url, namespace=namespace)
store.transact_on(connection, lambda tx: tx.add(row(1)))
for number, given in enumerate([connection, connections["default"]] * 2, 2):
    with transaction.atomic():
        store.transact_on(given, lambda tx: tx.add(row(number)), records=["key"])
        transaction.set_rollback(number > 3)
assert not {"asyncpg", "aiosqlite", "psycopg2"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.stores("sqlite", *SERVERS)
def test_django_commits_and_rolls_back_and_no_other_driver_is_imported(kind, store, url, namespace):
    if kind == "mysql":
        callers.mysqlclient()
    subprocess.run([sys.executable, "-c", DJANGO, url, namespace], check=True)
    assert claim(store) == [1, 2, 3]


@pytest.mark.stores("sqlite", "pgbouncer", *SERVERS)
@pytest.mark.parametrize("autocommit", [False, True], ids=["implicit", "explicit BEGIN"])
def test_first_use_migrates_beside_an_open_write(store, connect, namespace, autocommit):
    caller = connect(autocommit=autocommit)
    caller.sql(f"CREATE TABLE {namespace} (n INTEGER)")
    caller.end("commit")
    for number, end in enumerate(["ROLLBACK", "COMMIT"]):
        if autocommit:
            caller.sql("BEGIN")
        caller.sql(f"INSERT INTO {namespace} VALUES (1)")
        caller.transact(store, enqueue(number), records=["key"])
        caller.sql(end)
    assert claim(store) == [1]


@pytest.mark.stores("sqlite", *SERVERS)
def test_a_store_that_may_not_migrate_says_so(url, namespace, connect):
    store = open_store(url, namespace=namespace, migrate=False)
    with contextlib.closing(store), pytest.raises(ConfigError, match="tarry migrate"):
        connect().transact(store, enqueue(1))


@pytest.mark.stores("sqlite", "mysql")
def test_a_failed_step_leaves_nothing_for_the_caller_to_commit(store, connect):
    add(store, row(1), row(2))
    caller = connect()
    caller.transact(store, enqueue(3))
    with pytest.raises((sqlite3.IntegrityError, pymysql.IntegrityError)):
        caller.transact(
            store, lambda tx: (tx.remove(tx.jobs[job_id(1)]), tx.add(row(2))), jobs=job_ids(1)
        )
    caller.end("commit")
    assert claim(store) == [1, 2, 3]


@pytest.mark.stores("memory", "sqlite", *SERVERS)
def test_other_things_are_refused_by_name(store):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        with pytest.raises(ConfigError, match="store's own database"):
            store.transact_on(connection, enqueue(1))
        for thing in (connection.cursor(), sqlalchemy.create_engine("sqlite://"), "text"):
            with pytest.raises(ConfigError, match=f"cannot be a .*{type(thing).__name__}"):
                store.transact_on(thing, enqueue(1))
            with pytest.raises(ConfigError, match="cannot be a"):
                asyncio.run(store.atransact_on(thing, enqueue(1)))


@pytest.mark.stores("sqlite", "pgbouncer", *SERVERS)
@pytest.mark.parametrize("end", ["commit", "rollback"])
@pytest.mark.private_server
def test_of_two_callers_racing_for_an_absent_key_one_wins_and_neither_fails(
    store, connect, kind, backend, end
):
    def take(tx):
        if "unique" in tx.records:
            return False
        tx.put("unique", b"")
        return True

    def is_waiting():
        if kind == "mysql":
            return backend.sql("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0"
        return kind == "sqlite" or backend.sql("SELECT 1 FROM pg_locks WHERE NOT granted")

    store.migrate()
    first, second = connect(autocommit=True), connect(autocommit=True)
    for caller in (first, second):
        caller.sql("BEGIN")
    if kind == "mysql":
        second.sql("START TRANSACTION WITH CONSISTENT SNAPSHOT")
    assert first.transact(store, take, records=["unique"])
    with ThreadPoolExecutor() as pool:
        racing = pool.submit(second.transact, store, take, records=["unique"])
        until(is_waiting)
        first.sql(end)
        assert racing.result() == (end == "rollback")
    second.sql("COMMIT")
    assert store.read(["unique"]) == {"unique": b""}


@pytest.mark.stores(*SERVERS)
def test_an_open_transaction_that_added_jobs_blocks_nobody(store, connect):
    def decide(tx):
        tx.add(row(10))
        tx.add(row(11, State.SCHEDULED))
        tx.put("unique", b"")
        tx.delete("never stored")

    add(store, row(1, State.SCHEDULED), row(2, State.SCHEDULED))
    caller, other = connect(), connect()
    caller.transact(store, decide, jobs=job_ids(10, 11, 12), records=["unique", "absent"])
    other.transact(store, enqueue(13, State.SCHEDULED), records=["next"])
    other.end("commit")
    store.insert([new(9), new(14)])
    store.poll()
    assert finish(store, *claim(store), keep=0.0) == []
    assert increment(store, "neighbour") == 1
    store.purge(100, 0)
    assert store.count() == {}
    caller.end("commit")
    assert store.count() == {"q": {State.READY: 1, State.SCHEDULED: 1}}


@pytest.mark.stores(*SERVERS)
def test_jobs_that_a_caller_holds_are_passed_over(store, connect):
    states = [State.READY, State.SCHEDULED, State.SUCCEEDED, State.RUNNING]
    add(store, *(row(n, state, token="token") for n, state in enumerate(states * 2)))
    caller = connect()
    caller.transact(store, lambda tx: tx.save(tx.jobs[job_id(3)]), jobs=job_ids(0, 1, 2, 3))
    store.poll()
    assert claim(store) == [4, 5]
    store.purge(100, 100)
    assert finish(store, 4, 5, 7) == []
    seen = store.transact(lambda tx: list(tx.jobs), jobs=job_ids(*range(8)), skip_locked=True)
    assert seen == job_ids(4, 5, 7)
    assert store.count() == {"q": dict.fromkeys(states, 1) | {State.SUCCEEDED: 4}}


@pytest.mark.stores(*SERVERS)
def test_one_held_row_of_a_tiny_table_blocks_no_other(store, connect):
    add(store, row(2))
    connect().transact(store, lambda tx: tx.add(row(1)), records=["a"])
    connect().transact(store, lambda tx: tx.add(row(3)), jobs=job_ids(3, 4), records=["c", "d"])
    store.transact(lambda tx: tx.put("b", b""), jobs=job_ids(0, 2, 5), records=["b", "e"])
    assert claim(store) == [2]
    assert finish(store, 0, 2) == job_ids(0)


@pytest.mark.stores("mysql")
@pytest.mark.parametrize(
    ("growing", "held"), [("timer/", "unique/a"), ("edge/", "fence/a"), ("step/", "timer/a")]
)
def test_a_held_record_does_not_block_the_end_of_the_prefix_before_it(
    store, connect, growing, held
):
    store.purge(100, 0)
    store.transact(lambda tx: tx.put(held, b""))
    connect().transact(store, lambda tx: None, records=[held])
    # The table's pages split while it grows, and merge while it shrinks.
    for turn in range(8):
        keys = [f"{growing}{turn}/{n:0100}" for n in range(500)]
        store.transact(lambda tx, keys=keys: [tx.put(key, b"") for key in keys])
        store.transact(lambda tx, keys=keys: tx.deletes.update(keys))
        time.sleep(0.1)  # InnoDB removes deleted rows in the background
    assert [record.key for record in store.scan("", 10)] == [held]


@pytest.mark.stores("mysql")
def test_an_old_snapshot_does_not_hide_a_job(store, connect):
    caller = connect()
    caller.sql("START TRANSACTION WITH CONSISTENT SNAPSHOT")
    caller.transact(store, enqueue(0))  # though the snapshot is older even than the tables
    caller.end("commit")
    caller.sql("START TRANSACTION WITH CONSISTENT SNAPSHOT")
    add(store, row(1))
    assert caller.transact(store, lambda tx: list(tx.jobs), jobs=job_ids(1, 2)) == job_ids(1)


@pytest.mark.stores("postgres")
def test_neither_search_path_nor_pipeline_mode_matters(store, url):
    with psycopg.connect(url, options="-c search_path=tenant") as connection, connection.pipeline():
        store.transact_on(connection, enqueue(1), jobs=job_ids(1), records=["key"])
    assert claim(store) == [1]


@pytest.mark.stores("postgres")
def test_a_pooled_asyncpg_connection_works(store, url):
    async def main():
        pool = callers.asyncpg.create_pool(url, min_size=1, max_size=1)
        async with pool, pool.acquire() as connection, connection.transaction():
            await store.atransact_on(connection, enqueue(1))

    asyncio.run(main())
    assert claim(store) == [1]

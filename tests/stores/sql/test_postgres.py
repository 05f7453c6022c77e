"""Plans, notifications and poolers."""

import contextlib
import subprocess
import sys

import psycopg
import pytest

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.contract import State, Success
from tarry._stores.sql.statements import Statement
from tests.stores.contract.helpers import (
    add,
    change,
    claim,
    find,
    finish,
    increment,
    job_id,
    new,
    publish_until_received,
    row,
)
from tests.support.waiting import until

pytestmark = pytest.mark.stores("postgres")


def rows_read(store, namespace, operation):
    """How many rows and index entries of the jobs table the operation's statements read."""
    meter = Statement(
        "SELECT SUM(pg_stat_get_xact_tuples_returned(oid))::int8 FROM pg_class "
        f"WHERE relname LIKE 'tarry_{namespace}_jobs%'"
    )
    total, run = [], store._run

    def metered(program):
        before = (yield meter)[0][0]
        result, inner = None, program()
        try:
            while True:
                result = yield inner.send(result)._replace(alone=False, wait=True)
        except StopIteration as stop:
            total.append((yield meter)[0][0] - before)
            return stop.value

    store._run = lambda program, **_: run(lambda: metered(program), True, False)
    try:
        operation()
    finally:
        del store._run
    assert total
    return sum(total)


@pytest.mark.slow
@pytest.mark.stores("postgres", "pgbouncer")
@pytest.mark.parametrize("statistics", ["none", "of an empty table", "fresh"])
@pytest.mark.private_server
def test_work_does_not_grow_with_the_table(store, backend, namespace, statistics):
    def cycle():
        store.poll()
        numbers = claim(store, 10)
        assert len(numbers) == 10
        change(store, numbers[0], metadata=b"changed")
        assert finish(store, *numbers[:5]) == []
        successes = [Success(job_id(n), "token", b"%d" % n, 60.0) for n in numbers[5:]]
        assert store.finish(successes) == []
        assert len(find(store, 10, state=State.SUCCEEDED)) == 10
        assert find(store, 10, state=State.FAILED, task="rare") == [0]

    store.migrate()
    table = f"tarry_{namespace}_jobs"
    backend.sql(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    if statistics == "of an empty table":
        backend.sql(f"VACUUM ANALYZE {table}")
    add(store, row(0, State.FAILED, task="rare"))
    store.insert([new(number) for number in range(1, 11)])
    cycle()  # the plans are made now, while there is next to nothing
    store.insert([new(number) for number in range(11, 3000)])
    add(store, *(row(n, State.SUCCEEDED) for n in range(3000, 6000)))
    add(store, *(row(n, State.RUNNING) for n in range(6000, 8000)))
    if statistics == "fresh":
        backend.sql(f"ANALYZE {table}")
    assert 10 < rows_read(store, namespace, cycle) < 500


def test_a_burst_of_equal_notifications_is_merged_and_no_write_notifies(store, url, namespace):
    with psycopg.connect(url, autocommit=True) as listener:
        listener.execute(f"LISTEN tarry_{namespace}_hints")
        store.insert([new(1)])
        for _ in range(5000):
            store.publish("jobs", "q")
        store.publish("jobs", "end")
        payloads = []
        for notification in listener.notifies(timeout=30):
            payloads.append(notification.payload)
            if "end" in notification.payload:
                break
    assert "end" in payloads[-1]
    assert 1 < len(payloads) < 1000


@pytest.mark.slow
def test_notifications_are_sent_before_a_process_exits(store, url, namespace):
    received = []
    store.listen("news", received.append)
    until(lambda: "" in received)
    script = (
        "import sys; from tarry._stores import open_store;"
        "open_store(sys.argv[1], namespace=sys.argv[2]).publish('news', 'last words')"
    )
    subprocess.run([sys.executable, "-c", script, url, namespace], check=True)
    until(lambda: "last words" in received)


@pytest.mark.private_server
def test_a_listener_that_the_server_ended_comes_back(store, backend, url, namespace):
    received = []
    store.listen("news", received.append)
    until(lambda: "" in received)
    backend.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'tarry'"
    )
    until(lambda: received.count("") == 2)
    with contextlib.closing(open_store(url, namespace=namespace)) as other:
        publish_until_received(other, received)


@pytest.mark.stores("pgbouncer")
def test_nothing_stays_in_a_pooled_session(store, url):
    store.listen("news", print)
    store.insert([new(1)])
    assert (claim(store), increment(store), store.pushes) == ([1], 1, False)
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        for _ in range(35):  # round the whole pool
            left = connection.execute(
                "SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels() "
                "UNION SELECT name FROM pg_settings WHERE name ~ '^(enable|idle|plan|lock)_' "
                "AND setting <> boot_val"
            )
            assert left.fetchall() == []


def test_a_database_that_cannot_hold_every_name_is_refused(backend, url, namespace):
    backend.sql(f"CREATE DATABASE {namespace} ENCODING LATIN1 TEMPLATE template0")
    store = open_store(f"{url.rpartition('/')[0]}/{namespace}")
    with pytest.raises(ConfigError, match="LATIN1"):
        store.now()

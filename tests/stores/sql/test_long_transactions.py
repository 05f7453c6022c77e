"""Transactions that take long to decide or to write, on a healthy server."""

from contextlib import closing

import pytest

from tarry._stores import open_store
from tarry._stores.contract import State
from tarry._stores.sql import statements
from tests.stores.contract.helpers import add, increment, job_ids, new, put, row

pytestmark = pytest.mark.stores("postgres", "pgbouncer", "mysql")


@pytest.mark.stores("sqlite", "postgres", "mysql")
def test_a_transaction_that_reads_nothing_decides_before_it_takes_a_connection(url, namespace):
    one_connection = url if url.startswith("sqlite") else f"{url}?pool_size=1"
    with closing(open_store(one_connection, namespace=namespace)) as store:
        store.transact(lambda tx: tx.put("key", b"%d" % increment(store)))
        assert store.read(["key"]) == {"key": b"1"}


@pytest.mark.slow
def test_a_slow_decision_loses_its_locks_but_is_written_if_what_it_read_is_unchanged(
    url, namespace
):
    calls = []

    def decide(tx):
        calls.append(tx.now)
        # This returns once the server has ended our transaction, which is after our timeout.
        other.transact(lambda tx: None, records=["key"])
        tx.put("key", tx.records["key"] + b"+")
        tx.add(row(2, State.FAILED))

    with (
        closing(open_store(url, namespace=namespace, timeout=4)) as store,
        closing(open_store(url, namespace=namespace, timeout=60)) as other,
    ):
        put(other, {"key": b"value"})
        add(other, row(1))
        store.transact(decide, jobs=job_ids(1, 2), records=["key", "absent"])
        assert len(calls) == 1
        assert other.read(["key", "absent"]) == {"key": b"value+"}
        assert other.count() == {"q": {State.READY: 1, State.FAILED: 1}}


@pytest.mark.stores("postgres", "mysql")
def test_a_large_write_is_sent_in_parts_that_are_each_answered(store, monkeypatch):
    """So the timeout applies to each part, and the server never waits long for the next one."""
    store.migrate()
    unanswered = [0]  # the bytes of each request

    def measuring(program, execute):
        def measured(statement):
            unanswered[-1] += size(statement.params)
            if statement.wait:
                unanswered.append(0)
            return execute(statement)

        return statements.run(program, measured)

    def size(value):
        if isinstance(value, (list, tuple)):
            return sum(map(size, value))
        return len(value) if isinstance(value, bytes) else 0

    monkeypatch.setattr("tarry._stores.sql.server.store.run", measuring)
    add(store, *(row(number, payload=b"x" * 100_000) for number in range(200)))
    assert sum(unanswered) == 20_000_000
    assert max(unanswered) < 10_000_000
    assert store.count() == {"q": {State.READY: 200}}


@pytest.mark.stores("sqlite", "postgres", "mysql")
def test_a_transaction_reads_and_writes_more_keys_than_fit_one_statement(store, monkeypatch):
    monkeypatch.setattr(statements, "_KEYS_AT_ONCE", 3)
    keys = [f"key{number}" for number in range(10)]
    store.insert([new(number, delay=60) for number in range(7)])
    put(store, dict.fromkeys(keys[2:], b""))

    def decide(tx):
        seen = len(tx.jobs), len(tx.records)
        for job in list(tx.jobs.values()):
            tx.remove(job)
        for key in keys[:-1]:
            tx.delete(key)
        return seen

    assert store.transact(decide, jobs=job_ids(*range(10)), records=keys) == (7, 8)
    assert store.count() == {}
    assert [record.key for record in store.scan("", 99)] == keys[-1:]

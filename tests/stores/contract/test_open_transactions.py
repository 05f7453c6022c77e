"""A caller's open transaction holds up nothing that a worker does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tarry._errors import StoreUnavailable
from tarry._stores import open_store
from tarry._stores.contract import FORMAT, MAX_NAME_BYTES, RecordLocked, State, Success
from tests.stores.contract.helpers import (
    PAST,
    add,
    claim,
    find,
    finish,
    get,
    increment,
    job_id,
    job_ids,
    new,
    put,
    row,
)
from tests.stores.sql.callers import Caller

# SQLite has one write lock, and Redis has no transactions of a caller.
pytestmark = pytest.mark.stores("postgres", "pgbouncer", "mysql")


@pytest.fixture
def hold(kind, url, store):
    """Run a transaction on a caller's connection, which stays open until `hold.end`."""
    store.migrate()
    with closing(Caller("pymysql" if kind == "mysql" else "psycopg", url)) as caller:

        def hold(decide=lambda tx: None, **reads):
            return caller.transact(store, decide, **reads)

        hold.end = caller.end
        yield hold


@pytest.mark.parametrize("results", [[b"1"] * 3, [b"1", b"2", b"3"]], ids=["equal", "different"])
def test_finish_returns_a_held_job_and_finishes_the_others(store, hold, results):
    store.insert([new(n) for n in range(3)])
    claim(store)
    hold(jobs=job_ids(1))
    successes = [Success(job_id(n), "token", result, 60) for n, result in enumerate(results)]
    assert store.finish(successes) == job_ids(1)
    assert finish(store, 1) == job_ids(1)
    assert store.count() == {"q": {State.SUCCEEDED: 2, State.RUNNING: 1}}
    assert get(store, 2).result == results[2]
    hold.end("rollback")
    assert finish(store, 1) == []


@pytest.mark.parametrize("min_format", [1, FORMAT])
def test_claim_passes_held_jobs(store, hold, min_format):
    store.insert([new(n, min_format=min_format) for n in range(30)])
    hold(jobs=job_ids(*range(25)))
    assert claim(store, 2) == [25, 26]
    assert claim(store, 9) == [27, 28, 29]


def test_claim_does_not_wait_for_a_pause_that_is_not_committed(store, hold):
    store.insert([new(1)])
    hold(lambda tx: tx.put("paused", b""))
    assert claim(store) == [1]


def test_poll_passes_a_held_job_and_does_not_ask_to_be_repeated_at_once(store, hold):
    add(store, row(1, State.SCHEDULED), row(2, State.SCHEDULED, due=PAST + 1))
    hold(jobs=job_ids(1))
    polled = store.poll()
    assert polled.ready == {"q": PAST + 1}
    assert polled.next_due > polled.now


def test_wake_passes_a_held_job(store, hold):
    add(store, *(row(n, State.WAITING, wait_queue="g") for n in range(3)))
    hold(jobs=job_ids(0))
    store.transact(lambda tx: tx.unblock("g", 1), skip_locked=True)
    assert claim(store) == [1]


def test_purge_passes_held_jobs_records_and_counts(store, hold):
    add(store, row(1, State.FAILED))
    add(store, row(2, State.FAILED))
    put(store, {"a": b"", "b": b""}, expires=PAST)
    hold(lambda tx: tx.add(row(3, State.FAILED)), jobs=job_ids(1), records=["a", "absent"])
    store.purge(9, 0)
    assert find(store) == [1]
    hold.end("commit")
    assert store.count() == {"q": {State.FAILED: 2}}


@pytest.mark.parametrize("min_format", [1, FORMAT])
def test_inserts_go_on_beside_a_callers_inserts(store, hold, url, namespace, min_format):
    hold(lambda tx: tx.add(row(5, State.SCHEDULED, min_format=min_format)), jobs=job_ids(5, 7))
    with closing(open_store(url, namespace=namespace)) as other:
        other.insert([new(4, min_format=min_format), new(6, min_format=min_format, delay=60)])
        add(other, row(8, min_format=min_format))
        assert claim(other) == [8, 4]


def test_a_caller_that_starts_over_blocks_no_keys_but_its_own(store, hold):
    """The engine raises from `decide` when it finds that it must read more."""
    with pytest.raises(ZeroDivisionError):
        hold(lambda tx: 1 / 0, jobs=job_ids(5), records=["b"])
    hold(jobs=job_ids(5), records=["b", "c"])
    store.insert([new(4), new(6)])
    store.transact(lambda tx: [tx.put(key, b"") for key in ("a", "bb", "d")], skip_locked=True)
    assert claim(store) == [4, 6]


def test_a_caller_reads_a_long_queue_name_that_is_newer_than_its_snapshot(store, hold):
    hold(lambda tx: tx.add(row(1, queue="a" * MAX_NAME_BYTES, min_format=FORMAT)))
    hold(jobs=job_ids(1))
    add(store, row(2, queue="b" * MAX_NAME_BYTES, min_format=FORMAT))
    assert hold(lambda tx: tx.jobs[job_id(2)].queue, jobs=job_ids(2)) == "b" * MAX_NAME_BYTES


USES = {
    "read": (lambda tx: None, ["key"]),
    "put": (lambda tx: tx.put("key", b"ours"), []),
    "delete": (lambda tx: tx.delete("key"), []),
}


@pytest.mark.parametrize(
    ("use", "stored"), [*((use, True) for use in USES), ("read", False), ("put", False)]
)
def test_skip_locked_gives_up_on_a_held_record_and_writes_nothing(
    store, hold, url, namespace, use, stored
):
    write, keys = USES[use]
    store.insert([new(1)])
    if stored:
        put(store, {"key": b"old"})
    hold(lambda tx: tx.put("key", b"theirs"), records=["key"])

    def decide(tx):
        write(tx)
        tx.put("another", b"")
        tx.remove(tx.jobs[job_id(1)])

    # A store that waited for its timeout would outlast the test's own time limit.
    with closing(open_store(url, namespace=namespace, timeout=3600)) as worker:
        with pytest.raises(RecordLocked):
            worker.transact(decide, jobs=job_ids(1), records=keys, skip_locked=True)
        hold.end("commit")
        assert worker.read(["key", "another"]) == {"key": b"theirs"}
        assert claim(worker) == [1]


def test_skip_locked_waits_for_a_record_that_is_released_soon(store):
    locked, release = threading.Event(), threading.Event()

    def first(tx):
        locked.set()
        release.wait(30)
        tx.put("key", b"first")

    with ThreadPoolExecutor(1) as pool:
        store.migrate()
        done = pool.submit(store.transact, first, records=["key"])
        locked.wait(30)
        threading.Timer(0.02, release.set).start()
        seen = store.transact(lambda tx: tx.records, records=["key"], skip_locked=True)
        done.result()
    assert seen == {"key": b"first"}


def test_without_skip_locked_a_transaction_waits_until_its_timeout(store, hold, url, namespace):
    hold(lambda tx: tx.put("counter", b"5"))
    with (
        closing(open_store(url, namespace=namespace, timeout=0.5)) as hasty,
        pytest.raises(StoreUnavailable),
    ):
        increment(hasty)
    with pytest.raises(RecordLocked):  # which must not shorten the next wait
        store.transact(lambda tx: None, records=["counter"], skip_locked=True)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(increment, store)
        with pytest.raises(TimeoutError):
            waiting.result(1.5)  # longer than MySQL's own lock timeout
        hold.end("commit")
        assert waiting.result() == 6

"""Servers that are full, or that have lost keys."""

import itertools

import pytest

from tarry._errors import StoreUnavailable
from tarry._stores.contract import State
from tests.stores.contract.helpers import (
    FUTURE,
    add,
    change,
    claim,
    find,
    finish,
    job_id,
    job_ids,
    new,
    put,
    row,
)
from tests.support.redis_servers import RedisServer

pytestmark = [pytest.mark.stores("redis"), pytest.mark.slow]


def repeat_until_refused(write):
    with pytest.raises(StoreUnavailable, match="out of memory"):  # noqa: PT012
        for number in range(20_000):
            write(number)


def test_a_full_server_refuses_new_work_and_lets_workers_drain_it(start, connect):
    server = start(RedisServer("maxmemory 12mb"))
    producer = connect(server.url)
    producer.insert([new(0, delay=0.001)])
    repeat_until_refused(lambda number: producer.insert([new(number + 1, payload=bytes(20_000))]))
    server.ask("CONFIG", "SET", "maxmemory", "6mb")
    server.ask("SCRIPT", "FLUSH")
    stored = len(find(producer))

    store = connect(server.url)
    for grow in (
        lambda: store.insert([new(99_999)]),
        lambda: add(store, row(99_999)),
        lambda: put(store, {"chunk/file/0": bytes(100)}),
        lambda: put(store, {"cache/entry/key": b"value"}, FUTURE),
        lambda: put(store, {"cache/entry/key": b"value"}, store.now() + 1),
    ):
        with pytest.raises(StoreUnavailable, match="out of memory"):
            grow()
    assert len(find(store)) == stored

    put(store, {"heartbeat": bytes(100_000)}, FUTURE)
    put(store, {"lease": b"mine"}, store.now() + 60)
    assert len(store.read(["heartbeat", "lease"])) == len(store.scan("", 9)) == 2
    store.poll()
    failing, *rest = claim(store, stored)
    change(store, failing, state=State.FAILED, metadata=b"traceback")
    assert finish(store, *rest, keep=0) == []
    assert store.count() == {"q": {State.FAILED: 1, State.SUCCEEDED: stored - 1}}
    store.purge(stored, 0)
    store.insert([new(99_999)])
    assert claim(store) == [99_999]


@pytest.mark.parametrize(
    ("policy", "size", "ttl"),
    [
        ("noeviction", 50_000, 3600),
        ("noeviction", 4000, 200),
        ("allkeys-lru", 300_000, 3600),
        ("allkeys-random", 4000, 200),
    ],
)
def test_cache_entries_neither_evict_jobs_nor_leave_them_no_room(start, connect, policy, size, ttl):
    server = start(RedisServer("maxmemory 8mb", f"maxmemory-policy {policy}", "appendonly no"))
    store = connect(server.url)
    store.insert([new(number) for number in range(100)])
    expires = store.now() + ttl
    repeat_until_refused(lambda number: put(store, {f"cache/entry/{number}": bytes(size)}, expires))
    store.insert([new(100)])
    assert claim(store, 999) == list(range(101))
    assert server.info()["evicted_keys"] == "0"


@pytest.mark.parametrize("state", State)
def test_a_job_that_vanished_stops_nothing_and_is_no_longer_counted(
    store, backend, namespace, state
):
    wait_queue = "wait" if state is State.WAITING else None
    add(store, *(row(number, state, wait_queue=wait_queue, token="token") for number in (1, 2, 3)))
    backend.ask("HDEL", f"tarry:{{{namespace}}}:statuses", job_id(2))
    assert set(store.get(job_ids(1, 2, 3))) == set(job_ids(1, 3))
    store.transact(lambda tx: tx.unblock("wait", 9))
    store.poll()
    assert claim(store) == ([1, 3] if list(State).index(state) < 3 else [])
    finish(store, 1, 2, 3, keep=0)
    store.purge(9, 0)
    assert store.count() == {}


def test_find_passes_over_jobs_that_vanished(store, backend, namespace):
    store.insert([new(number, owner="ann") for number in range(6)])
    backend.ask("HDEL", f"tarry:{{{namespace}}}:statuses", *job_ids(5, 4, 2))
    assert find(store, 2, owner="ann") == find(store, 2) == [3, 1]
    assert store.count() == {"q": {State.READY: 3}}


def test_the_loss_of_any_one_key_stops_no_operation(url, backend, connect, namespace):
    for victim in itertools.count():
        name = f"{namespace}-{victim}"
        store = connect(url, namespace=name)
        add(store, *(row(n, state, wait_queue="g", owner="ann") for n, state in enumerate(State)))
        put(store, {"key": b"value"}, FUTURE)
        keys = sorted(backend.ask("KEYS", f"tarry:{{{name}}}:*"))
        if victim == len(keys):
            break
        backend.ask("DEL", keys[victim])
        store.poll()
        store.transact(lambda tx: tx.unblock("g", 9), jobs=job_ids(0, 1), records=["key"])
        finish(store, *claim(store))
        find(store), find(store, owner="ann"), store.count(), store.scan("", 9), store.purge(9, 0)
        store.insert([new(99)])
        assert claim(store) == [99], keys[victim]
        store.close()
    assert victim > 20


def test_nothing_but_bookkeeping_outlives_the_jobs_and_records(store, backend, namespace):
    store.insert([new(number, owner="ann", delay=number % 2 * 1e-6) for number in range(9)])
    add(store, row(9, State.WAITING, wait_queue="wait"))
    put(store, {"key": b""}, store.now() - 1)
    store.transact(lambda tx: tx.unblock("wait", 1))
    store.poll()
    finish(store, *claim(store), keep=0)
    store.purge(99, 0)
    store.count(), store.poll()
    left = backend.ask("KEYS", f"tarry:{{{namespace}}}:*")
    assert sorted(key.rpartition(b":")[2] for key in left) == [b"meta", b"receipts"]


def test_a_store_that_only_caches_needs_no_purging(store, backend, namespace):
    expired = store.now() - 1
    for number in range(50):
        put(store, {f"entry{number}": b""}, expired)
    assert backend.ask("ZCARD", f"tarry:{{{namespace}}}:records") == 1

"""Repeated requests, contention and notifications, where Redis does more than the contract."""

import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from tarry._stores.contract import FORMAT, JOBS_CHANNEL, State
from tarry._stores.redis import store as store_module
from tests.stores.contract.helpers import (
    PAST,
    add,
    change,
    claim,
    find,
    finish,
    get,
    increment,
    job_ids,
    new,
    publish_until_received,
    put,
    row,
)
from tests.support.waiting import until

pytestmark = pytest.mark.stores("redis")


@pytest.mark.private_server
def test_work_goes_on_after_the_scripts_are_flushed(store, backend):
    for number in range(2):
        store.insert([new(number)])
        backend.ask("SCRIPT", "FLUSH")
        assert claim(store) == [number]
        assert finish(store, number) == []
        assert increment(store) == number + 1


def test_a_lost_reply_is_recovered_with_its_first_answer(store, url, proxy, connect):
    remote = connect(proxy.route(url))

    def round_trip(first):
        numbers = [first, first + 1]
        proxy.lose_reply(b"unlucky")
        remote.insert([new(number, task="unlucky") for number in [*numbers, first + 2]])
        proxy.lose_reply(b"unlucky")
        assert claim(remote, 2, token="unlucky") == numbers
        proxy.lose_reply(b"unlucky")
        assert finish(remote, *numbers, 99, token="unlucky") == job_ids(99)
        proxy.lose_reply(b"unlucky")
        remote.transact(
            lambda tx: tx.put("log", tx.records.get("log", b"") + b"unlucky"), records=["log"]
        )
        assert claim(store) == [first + 2]

    # The first time, the lost reply may only be the server asking for the script.
    round_trip(0)
    round_trip(10)
    assert store.read(["log"]) == {"log": b"unlucky" * 2}


@pytest.mark.slow
def test_a_slow_transaction_is_not_starved_by_a_quick_one(store, url, connect):
    rival, stop, bumps = connect(url), threading.Event(), []

    def hammer():
        while not stop.is_set():
            bumps.append(increment(rival))

    def decide(tx):
        seen = len(bumps)
        for _ in range(20):  # gives the rival every chance to get in between
            if len(bumps) > seen + 1 or stop.wait(0.001):
                break
        tx.put("counter", b"%d" % (int(tx.records["counter"]) + 1_000_000))

    thread = threading.Thread(target=hammer)
    thread.start()
    try:
        until(lambda: bumps)
        store.transact(decide, records=["counter"])
    finally:
        stop.set()
        thread.join()
    assert store.read(["counter"]) == {"counter": b"%d" % (1_000_000 + len(bumps))}


def test_a_transaction_that_fails_with_a_key_reserved_does_not_keep_it(store, url, connect):
    rival, rounds = connect(url), []

    def decide(tx):
        rounds.append(tx)
        if len(rounds) == 3:
            raise RuntimeError("gone")
        increment(rival)
        tx.put("counter", b"0")

    with pytest.raises(RuntimeError):
        store.transact(decide, records=["counter"])
    assert increment(rival) == 3


def test_find_merges_more_indexes_than_one_round_can_read(store, monkeypatch):
    monkeypatch.setattr(store_module, "_CANDIDATES", 10)
    tasks = [f"task{n % 40}" if n % 3 else "busy" for n in range(300)]
    add(store, *(row(n, list(State)[n % 2], task=task) for n, task in enumerate(tasks)))
    assert find(store, 250) == list(range(299, 49, -1))
    assert find(store, 999) == list(range(299, -1, -1))


def test_a_scan_of_large_records_is_split_and_complete(store):
    put(store, {f"key{number}": bytes([number]) * (3 << 20) for number in range(5)})
    assert [record.value[-1] for record in store.scan("key", 9)] == list(range(5))


def test_equal_notifications_are_merged(store, url, connect):
    received = []
    connect(url).listen("news", received.append)
    publish_until_received(store, received)
    for _ in range(5000):
        store.publish("news", "same")
    publish_until_received(store, received, message="end")
    assert 1 <= received.count("same") < 1000


@pytest.mark.slow
def test_a_notification_is_sent_though_its_process_exits_at_once(store, url, namespace, connect):
    received = []
    store.listen("news", received.append)
    publish_until_received(connect(url), received)
    code = f"""
from tarry._stores import open_store
store = open_store({url!r}, namespace={namespace!r})
store.now()
store.publish("news", "first")
store.publish("news", "last")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    until(lambda: "last" in received)


def test_the_first_job_of_a_queue_is_announced_by_its_insert(store, url, connect):
    here, there = [], []
    store.listen(JOBS_CHANNEL, here.append)
    other = connect(url)
    other.listen(JOBS_CHANNEL, there.append)
    other.listen("news", there.append)
    publish_until_received(store, there)
    assert store.insert([new(1, queue="mail")])
    assert "mail" in here
    until(lambda: "mail" in there)
    assert not store.insert([new(2, queue="mail")])


def test_a_job_inserted_alone_is_stored_like_one_in_a_batch(store):
    fields = {"priority": -3, "owner": "ann", "metadata": b"\0n", "task": "é", "payload": b"\0p"}
    store.insert([new(3, **fields)])
    store.insert([new(2, **fields), new(9, priority=-4)])
    store.insert([new(1, **fields)])
    alone, batched = get(store, 3), get(store, 2)
    assert alone == replace(batched, id=alone.id, enqueued_at=alone.due, due=alone.enqueued_at)
    assert find(store, owner="ann") == find(store, task="é") == [3, 2, 1]
    change(store, 3, state=State.CANCELLED)
    assert store.count() == {"q": {State.READY: 3, State.CANCELLED: 1}}
    assert claim(store, 2) == [2, 1]


def test_bytes_that_a_later_release_adds_to_a_job_are_kept(store, backend, namespace):
    details, number = f"tarry:{{{namespace}}}:details", job_ids(1)[0]
    add(store, row(1, State.WAITING, wait_queue="wait"))
    backend.ask("HSET", details, number, backend.ask("HGET", details, number) + b"later")
    store.transact(lambda tx: tx.unblock("wait", 1))
    change(store, 1, state=State.SCHEDULED, payload=b"[]")
    store.poll()
    assert finish(store, *claim(store)) == []
    assert get(store, 1).state is State.SUCCEEDED
    assert backend.ask("HGET", details, number).endswith(b"later")


def test_purge_gets_past_any_number_of_jobs_that_need_a_newer_release(store):
    too_new = [row(n, State.FAILED, min_format=FORMAT + 1) for n in range(12_500)]
    add(store, *too_new, row(99_999, State.FAILED, due=PAST + 1))
    assert store.purge(100, 10**6).more
    assert not store.purge(100, 10**6).more
    assert get(store, 99_999) is None
    assert store.count() == {"q": {State.FAILED: 12_500}}

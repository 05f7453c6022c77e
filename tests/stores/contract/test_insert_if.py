"""`insert_if` stores a job and changes records only if they are as the caller expects."""

import contextlib

import pytest

from tarry._stores import open_store
from tarry._stores.contract import MAX_ESTIMATE_LAG, RecordChange, State
from tests.stores.contract.helpers import (
    FUTURE,
    NAMES,
    PAST,
    claim,
    find,
    get,
    in_threads,
    increment,
    new,
    put,
    row,
)

# With more partitions, it works only for records that are stored with the job.
pytestmark = pytest.mark.one_partition


def insert_if(store, number, *changes, lag=0.0, **fields):
    now = store.now() - lag
    job = row(number, enqueued_at=now, due=now, **fields)
    return store.insert_if(job, [RecordChange(*change) for change in changes])


def test_it_stores_the_job_and_the_records_together(store):
    put(store, {"a": b"1", "b": b"", "c": b"same"})
    store.insert([new(0)])
    before = store.now()
    fields = {"payload": b"\0\xff'", "metadata": b"{}", "needs_hooks": True, "owner": "me"}
    changes = [("a", b"1", b"2", FUTURE), ("b", b"", None), ("c", b"same", b"same")]
    changes += [("d", None, b"\0"), ("e", None, b"", FUTURE)]
    answer = insert_if(store, 1, *changes, lag=0.2, **fields)

    job = get(store, 1)
    assert answer.inserted
    assert before <= job.enqueued_at <= answer.now
    assert job == row(1, enqueued_at=job.enqueued_at, due=job.enqueued_at, **fields)
    assert [(r.key, r.value, r.expires) for r in store.scan("", 9)] == [
        ("a", b"2", FUTURE),
        ("b", b"", None),
        ("c", b"same", None),
        ("d", b"\0", None),
        ("e", b"", FUTURE),
    ]
    assert insert_if(store, 2, min_format=2).inserted
    assert claim(store) == [0, 1, 2]
    assert get(store, 2).min_format == 2


def test_a_waiting_job_is_counted_and_joins_its_wait_queue(store):
    for number in (1, 2):
        change = (f"k{number}", None, b"")
        assert insert_if(store, number, change, state=State.WAITING, wait_queue="w").inserted
    assert not insert_if(store, 3, change, state=State.WAITING, wait_queue="w").inserted
    assert store.count() == {"q": {State.WAITING: 2}}
    store.transact(lambda tx: tx.unblock("w", 1))
    assert claim(store) == [1]


@pytest.mark.parametrize(
    ("change", "lag"),
    [
        (("b", b"other", b"x"), 0),
        (("b", b"B ", None), 0),
        (("b", b"b", None), 0),
        (("b", None, b"x"), 0),
        (("absent", b"", b"x"), 0),
        (("expired", b"old", b"x"), 0),
        (("b", b"B", b"x"), -60),
        (("b", b"B", b"x"), 2 * MAX_ESTIMATE_LAG),
    ],
)
def test_a_refusal_writes_nothing_and_gives_the_records(store, change, lag):
    records = {"a": b"A", "b": b"B"}
    put(store, records)
    put(store, {"expired": b"old"}, PAST)
    answer = insert_if(store, 1, ("a", b"A", b"x"), change, ("z", None, b"x"), lag=lag)
    assert not answer.inserted
    assert answer.records == {key: records[key] for key in ("a", change[0]) if key in records}
    assert store.read(["a", "b", "absent", "expired", "z"]) == records
    assert store.count() == {}


def test_similar_keys_are_kept_apart(store):
    for number, key in enumerate(NAMES):
        assert insert_if(store, number, (key, None, key.encode())).inserted
    assert store.read(NAMES) == {key: key.encode() for key in NAMES}


def test_a_repeat_writes_nothing(store):
    put(store, {"k": b"1"})
    for _ in range(2):
        assert insert_if(store, 1, ("k", b"1", b"2"), state=State.WAITING, wait_queue="w").inserted
    assert insert_if(store, 1, ("k", b"2", b"3"), state=State.WAITING, wait_queue="w").inserted
    assert store.read(["k"]) == {"k": b"2"}
    assert store.count() == {"q": {State.WAITING: 1}}


@pytest.mark.stores("server")
def test_a_lost_reply_is_asked_for_again(url, namespace, proxy):
    with contextlib.closing(open_store(proxy.route(url), namespace=namespace)) as store:
        assert insert_if(store, 0, ("first", None, b"")).inserted
        proxy.lose_reply(b"this one")
        assert insert_if(store, 1, ("k", None, b"this one")).inserted
        assert (proxy.replies_lost, find(store)) == (1, [1, 0])


def test_no_update_is_lost_beside_transactions(store):
    store.migrate()

    def work(index):
        added, seen = 0, None
        for number in range(30 * index, 30 * index + 30):
            if index % 3 == 0:
                added += bool(increment(store))
                continue
            value = b"%d" % (int(seen or 0) + 1)
            answer = insert_if(store, number, ("counter", seen, value))
            added += answer.inserted
            seen = value if answer.inserted else answer.records.get("counter")
        return added

    total = sum(in_threads(6, work))
    assert int(store.read(["counter"])["counter"]) == total == 60 + len(find(store))

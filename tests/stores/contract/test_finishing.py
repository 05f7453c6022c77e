"""`transact(finishing=)`: successes, the jobs that wait for them, and whether a queue is empty."""

import pytest
from msgspec.structs import replace

from tarry._stores.contract import FORMAT, Ending, Finishing, State
from tests.stores.contract.helpers import (
    PAST,
    add,
    claim,
    find,
    get,
    in_threads,
    job_id,
    job_ids,
    new,
    numbers,
    put,
    row,
)


def ending(number, **fields):
    defaults = {"token": "token", "result": b"null", "keep": 60.0, "expected": b"{m}"}
    return Ending(job_id(number), **defaults | fields)


def transact(store, decide, endings=(), waiters=None, queues=None, **reads):
    finishing = Finishing(list(endings), waiters or {}, queues or {})
    return store.transact(decide, skip_locked=True, finishing=finishing, **reads)


def finished(store, *endings):
    return sorted(transact(store, lambda tx: tx.finished, endings))


def running(store, *which, **fields):
    add(store, *(row(n, **{"metadata": b"{m}", "needs_hooks": True} | fields) for n in which))
    assert claim(store) == list(which)


def waiter(number, wait_queue, **fields):
    return row(number, State.WAITING, wait_queue=wait_queue, **fields)


@pytest.mark.parametrize("min_format", [1, 2])
@pytest.mark.parametrize("results", [(b"1", b"1"), (b"1", b"\0\xff")])
@pytest.mark.parametrize("metadata", [None, b"{new}", b""])
def test_an_ending_changes_only_the_outcome_and_the_metadata(store, results, metadata, min_format):
    running(store, 1, 2, min_format=min_format)
    before, start = [get(store, 1), get(store, 2)], store.now()
    endings = [ending(n, result=r, metadata=metadata) for n, r in enumerate(results, 1)]
    assert finished(store, *endings) == job_ids(1, 2)
    for number, (was, result) in enumerate(zip(before, results, strict=True), 1):
        job = get(store, number)
        assert start <= job.finished_at <= store.now()
        assert job.delete_at == pytest.approx(job.finished_at + 60, abs=1e-4)
        changes = {"state": State.SUCCEEDED, "result": result, "finished_at": job.finished_at}
        stored = b"{m}" if metadata is None else metadata
        assert job == replace(was, **changes, due=job.due, metadata=stored)
    assert store.count() == {"q": {State.SUCCEEDED: 2}}
    assert find(store, state=State.SUCCEEDED) == [2, 1]


def test_an_ending_that_does_not_hold_is_left_out(store):
    running(store, 1, 2, 3)
    add(store, row(4, metadata=b"{m}", token="token"))
    wrong = [ending(2, token="other"), ending(3, expected=b"{M}"), ending(4), ending(5)]
    for one in wrong:
        assert finished(store, one) == []
    assert finished(store, ending(1), *wrong) == job_ids(1)
    assert finished(store, ending(1)) == []
    assert store.count() == {"q": {State.SUCCEEDED: 1, State.RUNNING: 2, State.READY: 1}}


def test_endings_and_other_writes_are_stored_together_or_not_at_all(store):
    running(store, 1, 2)

    def decide(tx):
        tx.put("ended", b"%d" % len(tx.finished))

    with pytest.raises(ZeroDivisionError):
        transact(store, lambda tx: (decide(tx), 1 / 0), [ending(1)])
    assert store.count() == {"q": {State.RUNNING: 2}}
    assert store.read(["ended"]) == {}
    transact(store, decide, [ending(1), ending(2, token="other")])
    assert store.read(["ended"]) == {"ended": b"1"}


def test_each_ending_counts_once_when_threads_race(store):
    running(store, *range(20))

    def decide(tx):
        tx.put("ended", b"%d" % (int(tx.records.get("ended", b"0")) + len(tx.finished)))

    def work(_):
        for number in range(20):
            transact(store, decide, [ending(number)], records=["ended"])

    in_threads(3, work)
    assert store.read(["ended"]) == {"ended": b"20"}
    assert store.count() == {"q": {State.SUCCEEDED: 20}}


def test_the_first_waiters_are_read_in_order_and_can_be_saved(store):
    add(
        store,
        waiter(1, "a"), waiter(2, "a", due=PAST - 1), waiter(3, "a", priority=1, payload=b"three"),
        waiter(4, "a"), waiter(5, "b", min_format=2), waiter(6, "c"),
    )  # fmt: skip

    def decide(tx):
        first = tx.jobs[job_id(3)]
        first.state, first.wait_queue, first.token = State.RUNNING, None, "next"
        tx.save(first)
        tx.unblock("a", 1)
        return tx.waiters

    waiters = transact(store, decide, waiters={"a": 3, "b": 2, "none": 1}, queues={"q": "paused"})
    assert numbers(job for job in waiters if job.id != job_id(5)) == [3, 2, 1]
    assert get(store, 5) in waiters
    assert [job.payload for job in waiters if job.id == job_id(3)] == [b"three"]
    assert store.count() == {"q": {State.WAITING: 4, State.RUNNING: 1, State.READY: 1}}
    assert claim(store) == [2]


def test_a_queue_is_empty_if_it_is_not_paused_and_has_no_ready_job(store):
    store.insert([new(1, queue="plain"), new(2, queue="marked", min_format=2)])
    store.insert([new(3, queue="later", delay=60), new(4, queue="newer", min_format=FORMAT + 1)])
    put(store, {"pause/held": b""})
    names = ["plain", "marked", "later", "newer", "held", "unused"]
    empty = transact(store, lambda tx: tx.empty_queues, queues={q: f"pause/{q}" for q in names})
    assert empty == {"later", "newer", "unused"}


def test_one_transaction_unblocks_many_wait_queues(store):
    add(store, *(waiter(n, f"w{n % 300}") for n in range(600)))
    store.transact(lambda tx: [tx.unblock(f"w{n}", 1) for n in range(300)])
    assert claim(store, 1000) == list(range(300))

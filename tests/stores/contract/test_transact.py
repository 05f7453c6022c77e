"""transact, and the records that it writes."""

import pytest
from msgspec.structs import replace

from tarry._stores.contract import MAX_KEY_BYTES, Record, State
from tests.stores.contract.helpers import (
    FUTURE,
    NAMES,
    PAST,
    add,
    change,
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
    wait_for_clock,
)

KEYS = [*NAMES, "k" * MAX_KEY_BYTES, "k" * (MAX_KEY_BYTES - 1) + "l", "😀" * (MAX_KEY_BYTES // 4)]


def keys(records):
    return [record.key for record in records]


def test_decide_sees_what_was_asked_for_and_exists(store):
    store.insert([new(1), new(2)])
    put(store, {"asked": b"\0v", "empty": b"", "other": b"x"})
    before = store.now()
    now, jobs, records = store.transact(
        lambda tx: (tx.now, tx.jobs, tx.records),
        jobs=job_ids(1, 3, 1),
        records=["asked", "empty", "absent", "asked"],
    )
    assert before <= now <= store.now()
    assert jobs == {job_id(1): get(store, 1)}
    assert records == {"asked": b"\0v", "empty": b""}


def test_skip_locked_leaves_out_nothing_that_is_free(store):
    store.insert([new(1), new(2)])
    seen = store.transact(lambda tx: set(tx.jobs), jobs=job_ids(1, 2, 3), skip_locked=True)
    assert seen == set(job_ids(1, 2))


def test_nothing_is_written_if_decide_raises(store):
    store.insert([new(1), new(2)])
    add(store, row(4, State.WAITING, wait_queue="wait"))
    put(store, {"kept": b"1"})
    stored = store.get(job_ids(1, 2, 3, 4))

    def decide(tx):
        tx.save(replace(tx.jobs[job_id(1)], state=State.FAILED))
        tx.remove(tx.jobs[job_id(2)])
        tx.add(row(3))
        tx.put("new", b"1")
        tx.delete("kept")
        tx.unblock("wait", 1)
        raise OSError("mine")

    with pytest.raises(OSError, match=r"^mine$"):
        store.transact(decide, jobs=job_ids(1, 2), records=["kept", "new"])
    assert store.get(job_ids(1, 2, 3, 4)) == stored
    assert store.read(["kept", "new"]) == {"kept": b"1"}
    assert increment(store, "new") == 1


def test_a_change_that_is_not_saved_is_not_stored(store):
    store.insert([new(1)])
    store.transact(lambda tx: setattr(tx.jobs[job_id(1)], "metadata", b"x"), jobs=job_ids(1))
    assert get(store, 1).metadata == b""


@pytest.mark.parametrize("state", State)
def test_a_job_can_be_added_in_any_state_with_every_field(store, state):
    job = row(
        1, state, priority=-100, owner="ann", payload=b"\0p", due=FUTURE + 0.25, metadata=b"\0n",
        needs_hooks=True, wait_queue="wait" if state is State.WAITING else None,
        attempt=70_000, token="t",
        started_at=PAST + 0.5, finished_at=PAST + 0.75, result=b"\0r",
    )  # fmt: skip
    add(store, job)
    assert get(store, 1) == job
    assert get(store, 1).needs_hooks is True
    assert store.count() == {"q": {state: 1}}
    assert find(store, state=state) == [1]


def test_times_keep_their_microseconds(store):
    moment = 1_800_000_000.123456
    add(store, row(1, due=moment, enqueued_at=moment, started_at=moment, finished_at=moment))
    job = get(store, 1)
    assert job.due == job.enqueued_at == job.started_at == job.finished_at == moment


def test_every_field_that_may_change_can_be_set_and_cleared(store):
    store.insert([new(1, owner="ann", payload=b"old")])
    first = get(store, 1)
    fields = {
        "state": State.WAITING, "payload": b"\0new", "due": PAST, "metadata": b"n",
        "needs_hooks": True, "wait_queue": "wait", "attempt": 3, "token": "t",
        "started_at": PAST, "finished_at": PAST + 1,
        "result": b"",
    }  # fmt: skip
    change(store, 1, **fields)
    assert get(store, 1) == replace(first, **fields)
    change(store, 1, **{name: getattr(first, name) for name in fields})
    assert get(store, 1) == first
    assert claim(store) == [1]


def test_a_job_can_move_from_any_state_to_any_other(store):
    moves = list(enumerate((old, target) for old in State for target in State))
    wait_queues = {State.WAITING: "wait"}
    add(
        store,
        *(row(n, old, wait_queue=wait_queues.get(old), token="token") for n, (old, _) in moves),
    )

    def decide(tx):
        for number, (_, target) in moves:
            job = tx.jobs[job_id(number)]
            job.state, job.wait_queue, job.due = target, wait_queues.get(target), PAST + 1
            tx.save(job)

    def moved_to(*states):
        return [number for number, (_, target) in moves if target in states]

    store.transact(decide, jobs=job_ids(*range(len(moves))))
    assert store.count() == {"q": dict.fromkeys(State, len(State))}
    for state in State:
        assert find(store, state=state)[::-1] == moved_to(state)
    assert len(finish(store, *range(len(moves)))) == len(moves) - len(State)
    assert claim(store) == moved_to(State.READY)
    store.poll()
    assert claim(store) == moved_to(State.SCHEDULED)
    store.transact(lambda tx: tx.unblock("wait", 99))
    assert claim(store) == moved_to(State.WAITING)
    store.purge(99, 99)
    assert store.count() == {"q": {State.RUNNING: 21, State.SUCCEEDED: 7}}


def test_a_removed_job_leaves_no_trace(store):
    for number, state in enumerate(State):
        wait_queue = "wait" if state is State.WAITING else None
        add(store, row(number, state, wait_queue=wait_queue, owner="ann"))
    everyone = job_ids(*range(len(State)))
    store.transact(lambda tx: [tx.remove(job) for job in list(tx.jobs.values())], jobs=everyone)
    store.transact(lambda tx: tx.unblock("wait", 1))
    polled = store.poll()
    assert (polled.ready, polled.next_due) == ({}, None)
    assert store.get(everyone) == store.count() == {}
    assert find(store) == find(store, owner="ann") == find(store, task="task") == claim(store) == []
    store.insert([new(0)])
    assert claim(store) == [0]


def test_a_job_can_be_added_and_changed_in_one_transaction(store):
    def decide(tx):
        tx.add(job := row(1))
        job.metadata = b"changed"
        tx.save(job)

    store.transact(decide, jobs=job_ids(1))
    assert get(store, 1) == row(1, metadata=b"changed")


@pytest.mark.one_partition
def test_a_gate_wakes_its_jobs_in_line_order_and_they_keep_their_due(store):
    waiting = {9: {}, 8: {}, 7: {"due": PAST - 1, "queue": "other"}, 6: {"priority": 1}, 5: {}}
    add(
        store,
        *(row(n, State.WAITING, wait_queue="wait", **fields) for n, fields in waiting.items()),
    )
    add(store, row(1, State.WAITING, wait_queue="Gate"), row(2, State.WAITING))
    store.transact(lambda tx: (tx.unblock("wait", 1), tx.unblock("wait", 2), tx.unblock("wait", 0)))
    assert find(store, state=State.READY) == [9, 7, 6]
    assert get(store, 7) == row(7, State.READY, due=PAST - 1, queue="other")
    assert store.count() == {"q": {State.READY: 2, State.WAITING: 4}, "other": {State.READY: 1}}
    store.transact(lambda tx: (tx.unblock("wait", 10**9), tx.unblock("nobody", 1)))
    assert claim(store) == [6, 9, 8, 5]
    assert find(store, state=State.WAITING) == [2, 1]


def test_waking_comes_after_the_other_writes(store):
    add(
        store,
        row(1, State.WAITING, wait_queue="wait"),
        row(2, State.WAITING, wait_queue="wait"),
        row(3),
    )

    def decide(tx):
        tx.unblock("wait", 2)
        tx.remove(tx.jobs[job_id(1)])
        tx.save(replace(tx.jobs[job_id(2)], wait_queue="elsewhere"))
        tx.save(replace(tx.jobs[job_id(3)], state=State.WAITING, wait_queue="wait"))
        tx.add(row(4, State.WAITING, wait_queue="wait"))
        tx.add(row(5, State.WAITING, wait_queue="wait"))

    store.transact(decide, jobs=job_ids(1, 2, 3))
    assert claim(store) == [3, 4]


def test_gates_are_told_apart_byte_for_byte(store):
    add(
        store,
        *(
            row(number, State.WAITING, wait_queue=wait_queue)
            for number, wait_queue in enumerate(KEYS)
        ),
    )
    for number, wait_queue in enumerate(KEYS):
        assert get(store, number).wait_queue == wait_queue
        store.transact(lambda tx, wait_queue=wait_queue: tx.unblock(wait_queue, 99))
        assert claim(store) == [number]


@pytest.mark.slow
def test_one_transaction_can_write_thousands_of_jobs_and_records(store):
    many = range(9000)
    names = [f"key{number:05}" for number in many]
    store.insert([new(number) for number in many])

    def decide(tx):
        for number in many:
            tx.save(replace(tx.jobs[job_id(number)], state=State.WAITING, wait_queue="wait"))
            tx.put(names[number], b"v")
        tx.unblock("wait", 8999)

    store.transact(decide, jobs=job_ids(*many), records=names)
    assert store.count() == {"q": {State.READY: 8999, State.WAITING: 1}}
    assert list(store.read(names).values()) == [b"v"] * 9000
    assert keys(store.scan("key", 10_000)) == names
    store.transact(lambda tx: [tx.delete(name) for name in names])
    assert store.scan("key", 1) == []


def test_records_can_be_put_and_deleted_with_or_without_asking(store):
    put(store, dict.fromkeys("abcd", b"old"))

    def decide(tx):
        for key in "acef":
            tx.put(key, b"new")
        for key in "bdgh":
            tx.delete(key)

    store.transact(decide, records=list("abeg"))
    assert store.read(list("abcdefgh")) == dict.fromkeys("acef", b"new")
    assert keys(store.scan("", 99)) == list("acef")


def test_asking_for_an_absent_record_does_not_create_it(store):
    store.transact(lambda tx: tx.put("other", b""), records=["absent"])
    assert keys(store.scan("", 9)) == ["other"]
    assert store.transact(lambda tx: tx.records, records=["absent"]) == {}


def test_record_keys_are_told_apart_byte_for_byte(store):
    records = {key: b"\0" + key.encode() for key in KEYS}
    put(store, records)
    assert store.read(KEYS) == store.transact(lambda tx: tx.records, records=KEYS) == records
    in_order = sorted(KEYS, key=str.encode)
    for key in ["", *KEYS]:
        assert store.read([key]) == ({key: records[key]} if key else {})
        assert keys(store.scan(key, 99)) == [k for k in in_order if k.startswith(key)]
        assert keys(store.scan("", 2, key)) == [k for k in in_order if k > key][:2]


def test_the_largest_record_comes_back_whole(store):
    value = bytes(range(256)) * (8 * 4096)
    put(store, {"big": value})
    assert store.read(["big"]) == {"big": value}
    assert store.transact(lambda tx: tx.records["big"] == value, records=["big"])
    assert store.scan("big", 1, values=False) == [Record("big", b"", None, 8 << 20)]


def test_scan_pages_through_a_prefix(store):
    put(store, {"a": b"", "b": b"1", "b/1": b"22", "b/3": b"", "b0": b"", "c": b""})
    put(store, {"b/2": b"\0\0\0"}, FUTURE + 0.5)
    assert store.scan("b/", 2) == [
        Record("b/1", b"22", None, 2),
        Record("b/2", b"\0\0\0", FUTURE + 0.5, 3),
    ]
    assert store.scan("b/", 1, "b/1", values=False) == [Record("b/2", b"", FUTURE + 0.5, 3)]
    assert keys(store.scan("b/", 2, "b/2")) == ["b/3"]
    assert (
        keys(store.scan("b/", 9, "a")) == keys(store.scan("b/", 9, "b/")) == ["b/1", "b/2", "b/3"]
    )
    assert store.scan("b/", 9, "b/3") == store.scan("b/", 9, "c") == []


def test_an_expired_record_is_absent_everywhere(store):
    expires = store.now() + 0.05
    put(store, {"soon": b"7"}, expires)
    put(store, {"long ago": b"7"}, PAST)
    wait_for_clock(store, expires)
    both = ["soon", "long ago"]
    assert store.read(both) == store.read(["soon"]) == {}
    assert store.transact(lambda tx: tx.records, records=both) == {}
    assert store.scan("", 9) == []
    assert increment(store, "soon") == 1
    assert store.scan("", 9) == [Record("soon", b"1", None, 1)]


def test_a_put_replaces_the_expiry(store):
    expires = store.now() + 0.05
    put(store, {"forever": b"old", "later": b"old"}, expires)
    put(store, {"forever": b"new", "gone": b"old"})
    put(store, {"later": b"new"}, FUTURE)
    put(store, {"gone": b"new"}, PAST)
    wait_for_clock(store, expires)
    store.purge(99, 99)
    assert store.scan("", 9) == [
        Record("forever", b"new", None, 3),
        Record("later", b"new", FUTURE, 3),
    ]


def test_expired_records_do_not_shorten_a_page(store):
    expires = store.now() + 0.05
    put(store, {f"k{number:04}": b"" for number in range(2500)}, expires)
    put(store, {"k0000": b"", "k2000": b"", "k9999": b""})
    wait_for_clock(store, expires)
    assert keys(store.scan("k", 3)) == ["k0000", "k2000", "k9999"]

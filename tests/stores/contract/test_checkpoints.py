"""`checkpoint`: records and metadata of running jobs, written without reading the jobs."""

import pytest
from msgspec.structs import replace

from tarry._stores.contract import Checkpoint, State
from tests.stores.contract.helpers import (
    FUTURE,
    NAMES,
    add,
    change,
    claim,
    finish,
    get,
    in_threads,
    job_id,
    job_ids,
    put,
    row,
)

# With more partitions, it works only for records that are stored with the job.
pytestmark = pytest.mark.one_partition


def checkpoint(number, **fields):
    defaults = {"token": "token", "expected": b"[a]", "metadata": b"[a,b]"}
    return Checkpoint(job_id(number), **defaults | {"records": {f"r/{number}": b"v"}} | fields)


def running(store, *which, **fields):
    add(store, *(row(n, **{"metadata": b"[a]"} | fields) for n in which))
    assert claim(store, len(which)) == list(which)


def records(store):
    return {record.key: record.value for record in store.scan("r/", 1000)}


def test_it_changes_only_the_metadata_and_the_records(store):
    every_byte = bytes(range(256))
    edits = [
        (b"", b"{}"), (b"[a]", b"[a,b]"), (b"[a,b]", b"[a]"), (b"[a]", b"[a]"), (b"abc", b"xbc"),
        (b"abc", b""), (b"\0\0", b"\0\0\0"), (every_byte * 40, every_byte * 39 + b"\xff" * 2000),
    ]  # fmt: skip
    numbers = range(len(edits))
    add(store, *(row(n, metadata=edits[n][0], owner="o", min_format=1 + n % 2) for n in numbers))
    claim(store)
    before = store.get(job_ids(*numbers))

    changed = store.checkpoint(
        [
            checkpoint(n, expected=old, metadata=new, records={f"r/{n}": new})
            for n, (old, new) in enumerate(edits)
        ]
    )

    assert changed == set(before)
    for n, (_, new) in enumerate(edits):
        assert get(store, n) == replace(before[job_id(n)], metadata=new, needs_hooks=True)
    assert records(store) == {f"r/{n}": new for n, (_, new) in enumerate(edits)}
    assert finish(store, 0) == job_ids(0)
    assert store.count() == {"q": {State.RUNNING: len(edits)}}


def test_each_is_refused_whole_unless_the_job_is_as_expected(store):
    running(store, 1, 2, 3, 4, 5)
    change(store, 4, state=State.READY)
    change(store, 5, metadata=b"[A]")
    before = store.get(job_ids(2, 3, 4, 5))
    stale = [checkpoint(2, token="Token"), checkpoint(3, expected=b"[a"), checkpoint(4)]

    assert store.checkpoint([checkpoint(6), checkpoint(5), *stale, checkpoint(1)]) == {job_id(1)}
    assert store.checkpoint([checkpoint(1, records={"r/again": b""})]) == set()
    assert store.checkpoint([]) == set()
    assert store.get(before) == before
    assert records(store) == {"r/1": b"v"}


def test_it_stores_any_number_of_records_and_ends_their_expiry(store):
    running(store, 1, 2)
    put(store, {"r/a": b"old"}, FUTURE)
    wanted = {f"r/{name}": name.encode() for name in NAMES}

    assert store.checkpoint([checkpoint(1, records={})]) == {job_id(1)}
    assert store.checkpoint([checkpoint(2, records=wanted)]) == {job_id(2)}
    assert records(store) == wanted
    assert {record.expires for record in store.scan("r/", 1000)} == {None}


def test_a_batch_may_be_larger_than_one_statement(store):
    running(store, *range(400))
    values = {n: bytes([n % 256]) * (1 << 20 if n % 40 == 0 else 1) for n in range(400)}

    batch = [checkpoint(n, records={f"r/{n}": value}) for n, value in values.items()]

    assert store.checkpoint(batch) == set(job_ids(*values))
    assert records(store) == {f"r/{n}": value for n, value in values.items()}


@pytest.mark.parametrize("rivals", [1, 2])
def test_no_change_is_lost_beside_transactions_and_other_checkpoints(store, rivals):
    running(store, 1, metadata=b"")

    def append(tx):
        tx.jobs[job_id(1)].metadata += b"t"
        tx.save(tx.jobs[job_id(1)])

    def work(index):
        stored = 0
        for n in range(25):
            if index == 0:
                store.transact(append, jobs=job_ids(1))
            else:
                old, new = get(store, 1).metadata, {f"r/{index}/{n}": b""}
                batch = [checkpoint(1, expected=old, metadata=old + b"c", records=new)]
                stored += len(store.checkpoint(batch))
        return stored

    stored = sum(in_threads(1 + rivals, work))

    assert sorted(get(store, 1).metadata) == sorted(b"t" * 25 + b"c" * stored)
    assert len(records(store)) == stored

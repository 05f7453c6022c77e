"""One claim or poll covers any number of queues, in the same number of round trips."""

import contextlib

import pytest

from tarry._stores import open_store
from tarry._stores.contract import MAX_NAME_BYTES, ClaimRequest, State
from tests.stores.contract.helpers import (
    NAMES,
    PAST,
    add,
    claim,
    find,
    in_threads,
    new,
    numbers,
    put,
    row,
)


def claim_many(store, limits, token="token"):
    requests = [ClaimRequest(queue, limit, f"stop/{queue}") for queue, limit in limits.items()]
    by_queue = {}
    for job in store.claim_many(requests, token):
        by_queue.setdefault(job.queue, []).extend(numbers([job]))
    return by_queue


def test_each_queue_has_its_own_limit_order_and_pause(store):
    formats = {"plain": [1] * 4, "marked": [2] * 4, "mixed": [1, 2, 1, 2], "paused": [1, 2, 1, 2]}
    store.insert(
        [
            new(10 * tens + n, queue=queue, min_format=min_format, priority=(n == 3 and 5) or 0)
            for tens, queue in enumerate(formats)
            for n, min_format in enumerate(formats[queue])
        ]
    )
    store.insert([new(50, queue="other"), new(60, queue="none wanted")])
    put(store, {"stop/paused": b""})
    limits = {"plain": 2, "marked": 9, "empty": 1, "mixed": 3, "paused": 9, "none wanted": 0}

    assert claim_many(store, limits) == {
        "plain": [3, 0],
        "marked": [13, 10, 11, 12],
        "mixed": [23, 20, 21],
    }
    assert claim_many(store, limits) == {"plain": [1, 2], "mixed": [22]}
    assert claim_many(store, limits) == claim_many(store, {}) == {}
    assert len(find(store, state=State.RUNNING)) == 12


def test_a_poll_follows_queues_that_come_and_go(store):
    ready = {}
    for turn, names in enumerate([NAMES[:3], NAMES[3:30], NAMES[30:31], NAMES[31:], []]):
        ready |= {name: PAST + NAMES.index(name) for name in names}
        add(store, *(row(NAMES.index(name), queue=name, due=ready[name]) for name in names))
        assert store.poll().ready == ready
        for name in sorted(ready)[turn % 2 :: 2]:
            assert claim(store, queue=name) == [NAMES.index(name)]
            del ready[name]
    assert store.poll().ready == ready


def test_claims_over_the_same_queues_never_share_a_job(store):
    queues = [f"q{n}" for n in range(6)]
    store.insert([new(n, queue=queues[n % 6], min_format=1 + (n % 4 == 0)) for n in range(300)])

    def drain(index):
        mine, limits = [], dict.fromkeys(queues[:: 1 if index % 2 else -1], 3)
        while got := claim_many(store, limits, f"token-{index}"):
            mine += [number for some in got.values() for number in some]
        return mine

    assert sorted(number for mine in in_threads(4, drain) for number in mine) == list(range(300))


@pytest.mark.stores("server")
@pytest.mark.one_partition
def test_round_trips_do_not_grow_with_the_queues(store, proxy, url, namespace):
    def round_trips(first, count):
        """For a new process's first poll, its next poll, a count, a listing and a claim."""
        # Every third name is too long to be part of its marked jobs' stored name.
        queues = [
            f"q{n}".ljust(MAX_NAME_BYTES if n % 3 == 0 else 0, "x")
            for n in range(first, first + count)
        ]
        for n, queue in enumerate(queues, first):
            states = [State.READY, State.READY, State.FAILED]
            rows = [row(3 * n + i, state, queue=queue) for i, state in enumerate(states)]
            rows[0].min_format, rows[1].min_format = 1 + (n % 3 < 2), 1 + (n % 3 == 1)
            jobs.extend(rows)
        add(store, *jobs[3 * first :])
        with contextlib.closing(open_store(proxy.route(url), namespace=namespace)) as remote:
            remote.read(["connect"])
            made = []
            for operation, size in [
                (lambda: remote.poll().ready, count),
                (lambda: remote.poll().ready, count),
                (remote.count, first + count),
                (lambda: find(remote, 5, state=State.FAILED), 5),
                (lambda: claim_many(remote, dict.fromkeys(queues, 5)), count),
            ]:
                before = proxy.round_trips
                assert len(operation()) == size
                made.append(proxy.round_trips - before)
            return made

    jobs = []
    round_trips(0, 6)  # Redis loads its scripts
    few, many = round_trips(6, 6), round_trips(12, 120)
    assert all(0 < more <= less <= 5 for less, more in zip(few, many, strict=True)), (few, many)

import itertools
import random

import pytest
from msgspec.structs import replace

from tarry._stores.contract import FINAL, JobFilter, Purged, State
from tests.stores.contract.helpers import (
    FUTURE,
    PAST,
    add,
    change,
    claim,
    find,
    finish,
    get,
    job_id,
    job_ids,
    new,
    numbers,
    put,
    row,
    wait_for_clock,
)


def test_find_returns_whole_jobs_without_their_payloads(store):
    store.insert([new(1, owner="ann", metadata=b"\0n"), new(2), new(3)])
    claim(store, 2)
    finish(store, 1, result=b"\0r")
    assert store.find(JobFilter(), 9) == [replace(get(store, n), payload=b"") for n in (3, 2, 1)]


@pytest.mark.stores("memory", "postgres", "mysql", "redis", soak="all")
def test_find_pages_by_id_under_every_combination_of_filters(store):
    choices = {
        "state": list(State),
        "queue": ["q", "other"],
        "task": ["task", "other"],
        "owner": ["ann", "bob"],
    }
    chance = random.Random(1)
    jobs = [
        row(
            number,
            chance.choice(choices["state"]),
            queue=chance.choice(choices["queue"]),
            task=chance.choice(choices["task"]),
            owner=chance.choice([None, *choices["owner"]]),
            priority=chance.randint(-1, 1),
            due=FUTURE + chance.randrange(99),
        )
        for number in chance.sample(range(1000), 150)
    ]
    add(store, *jobs)
    for values in itertools.product(*([None, *options] for options in choices.values())):
        where = {name: value for name, value in zip(choices, values, strict=True) if value}
        matches = [job for job in jobs if all(getattr(job, k) == v for k, v in where.items())]
        expected, before = sorted(numbers(matches), reverse=True), None
        while len(page := find(store, 7, before, **where)) == 7:
            assert page == expected[:7], where
            expected, before = expected[7:], job_id(page[-1])
        assert page == expected, where


def test_find_starts_below_an_id_that_is_not_stored(store):
    store.insert([new(1), new(3), new(5)])
    assert find(store, before=job_id(4)) == [3, 1]
    assert find(store, before=job_id(1)) == []


def test_find_follows_jobs_through_the_fast_paths(store):
    store.insert([new(1), new(2), new(3), new(4, delay=0.01), new(5, at=FUTURE)])
    claim(store, 2)
    finish(store, 1)
    wait_for_clock(store, get(store, 4).due)
    store.poll()
    expected = {State.SUCCEEDED: [1], State.RUNNING: [2], State.READY: [4, 3], State.SCHEDULED: [5]}
    for state in State:
        assert find(store, state=state) == expected.get(state, [])
        assert find(store, state=state, queue="q", task="task") == expected.get(state, [])


def test_find_reaches_a_rare_match_behind_thousands_of_others(store):
    store.insert([new(0, task="rare", owner="ann"), new(1, task="rare", owner="bob", at=FUTURE)])
    store.insert([new(number, owner="ann") for number in range(2, 3000)])
    assert find(store, 5, task="rare") == [1, 0]
    assert find(store, 5, task="rare", owner="ann", queue="q", state=State.READY) == [0]
    assert find(store, 5, task="absent") == find(store, 5, queue="absent") == []


def test_purge_deletes_only_final_jobs_that_are_due(store):
    add(store, *(row(number, state, owner="ann") for number, state in enumerate(State)))
    add(store, *(row(10 + number, state, due=FUTURE) for number, state in enumerate(FINAL)))
    assert store.purge(99, 99) == Purged(False, [])
    assert store.count() == {"q": dict.fromkeys(State, 1)}
    assert find(store) == find(store, task="task") == [12, 11, 10, 3, 2, 1, 0]
    assert find(store, owner="ann") == [3, 2, 1, 0]
    assert store.get(job_ids(4, 5, 6)) == {}


def test_a_finished_job_is_purged_after_its_keep(store):
    store.insert([new(1), new(2)])
    claim(store)
    finish(store, 1, keep=0.01)
    finish(store, 2, keep=3600)
    wait_for_clock(store, get(store, 1).due)
    store.purge(99, 99)
    assert find(store) == [2]


@pytest.mark.one_partition
def test_purge_caps_each_final_state_across_queues_earliest_due_first(store):
    add(store, *(row(n, State.SUCCEEDED, due=FUTURE - n, queue=f"q{n % 2}") for n in range(6)))
    add(store, *(row(n, State.FAILED, due=FUTURE + n) for n in range(10, 14)))
    add(store, *(row(n, State.CANCELLED, due=FUTURE - 99) for n in range(20, 23)))
    add(store, *(row(n, State.READY) for n in range(30, 35)))
    assert store.purge(99, 3) == Purged(False, [])
    assert find(store) == [34, 33, 32, 31, 30, 22, 21, 20, 13, 12, 11, 2, 1, 0]


@pytest.mark.one_partition
def test_jobs_that_are_due_count_towards_the_cap(store):
    add(store, *(row(n, State.FAILED, due=PAST + n if n < 2 else FUTURE + n) for n in range(6)))
    store.purge(99, 3)
    assert find(store) == [5, 4, 3]


@pytest.mark.one_partition
def test_purge_stops_at_its_limit_and_says_that_there_is_more(store):
    add(store, *(row(number, State.SUCCEEDED, due=PAST + number) for number in range(5)))
    assert store.purge(3, 99).more
    assert find(store) == [4, 3]
    assert not store.purge(3, 99).more
    assert store.count() == {}


def test_purge_works_through_expired_records_and_spares_the_rest(store):
    expires = store.now() + 0.05
    put(store, {f"old{number}": b"" for number in range(5)}, expires)
    put(store, {"later": b""}, FUTURE)
    put(store, {"forever": b""})
    wait_for_clock(store, expires + 0.002)
    assert not all(store.purge(3, 99).more for _ in range(2))
    assert [record.key for record in store.scan("", 9)] == ["forever", "later"]


def test_purge_leaves_watched_jobs_to_the_caller(store):
    add(
        store,
        row(1, State.SUCCEEDED, needs_hooks=True),
        row(2, State.SUCCEEDED),
        row(3, State.FAILED, needs_hooks=True, due=FUTURE),
        row(4, State.FAILED, needs_hooks=True, due=FUTURE + 1),
        row(5, State.RUNNING, needs_hooks=True),
    )
    assert store.purge(99, 99) == Purged(False, job_ids(1))
    assert sorted(store.purge(99, 1).needs_hooks) == job_ids(1, 3)
    assert find(store) == [5, 4, 3, 1]
    change(store, 1, due=FUTURE)
    assert store.purge(99, 99).needs_hooks == []


def test_a_replayed_job_is_no_longer_prunable(store):
    add(store, row(1, State.FAILED))
    change(store, 1, state=State.READY)
    store.purge(99, 0)
    assert claim(store) == [1]

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tarry._core.monotonic import MonotonicClock
from tarry._worker.supervisor.placement import share
from tarry._worker.supervisor.prefetch import Claim, Prefetcher

pytestmark = pytest.mark.logic


def finish(pace, size, seconds, queue="a", payload=10, queues=1):
    claim = Claim("t", queue, size, size * payload, at=0, queues=queues)
    pace.took(claim, size)
    pace._clock.now = lambda: seconds
    pace.released(claim, size)


def test_tiny_jobs_earn_large_claims_for_their_own_queue_only():
    pace = Prefetcher(8, (), MonotonicClock())
    finish(pace, 200, 0.002)
    assert pace.choose({"a"}, 8, prefetch=True) == {"a": 808}
    assert pace.choose({"b"}, 8, prefetch=True) == {"b": 8}


def test_slow_jobs_are_claimed_only_for_free_slots():
    pace = Prefetcher(8, (), MonotonicClock())
    finish(pace, 8, 0.05)
    assert pace.choose({"a"}, 8, prefetch=True) == {"a": 8}


def test_a_small_claim_earns_by_all_the_jobs_that_ran_beside_it():
    pace = Prefetcher(8, (), MonotonicClock())
    pace.took(Claim("earlier", "a", 6, 0, at=0), 6)
    finish(pace, 2, 0.0125)
    assert pace.choose({"a"}, 8, prefetch=True) == {"a": 2 + 16}


def test_large_payloads_keep_claims_small():
    pace = Prefetcher(8, (), MonotonicClock())
    finish(pace, 8, 0.001, payload=1 << 20)
    assert pace.choose({"a"}, 8, prefetch=True)["a"] <= 12


def test_queues_of_short_jobs_split_one_claim_and_take_turns():
    pace, queues = Prefetcher(8, (), MonotonicClock()), [f"q{n}" for n in range(100)]
    for queue in queues:
        finish(pace, 10, 0.002, queue, queues=50)
    turns = []
    for _ in range(3):
        turns.append(pace.choose(queues, 8, prefetch=True))
        pace.served(turns[-1])
    assert turns == [dict.fromkeys(some, 20) for some in (queues[:50], queues[50:], queues[:50])]


def test_other_queues_split_the_free_slots_in_a_claim_of_their_own():
    pace, queues = Prefetcher(8, (), MonotonicClock()), ["slow", "short", "new", "busy"]
    finish(pace, 2, 0.05, "slow")
    finish(pace, 200, 0.002, "short")
    pace.took(Claim("t", "busy", 2, 0, at=0), 2)
    assert pace.choose(queues, 8, prefetch=True) == {"slow": 2, "new": 2}
    pace.served(["slow", "new"])
    assert pace.choose(queues, 8, prefetch=True) == {"short": 802}


def test_a_strict_worker_claims_from_one_queue_at_a_time():
    pace = Prefetcher(8, ("a", "b", "c"), MonotonicClock())
    assert pace.choose({"c", "b"}, 8, prefetch=True) == {"b": 8}


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(0, 30))
def test_jobs_go_in_order_to_the_least_loaded_children(loads, count):
    children = [SimpleNamespace(jobs=[None] * load) for load in loads]
    shares = share(list(range(count)), children)

    assert [job for _, jobs in shares for job in jobs] == list(range(count))
    for child, jobs in shares:
        child.jobs += jobs
    lightest = min(len(child.jobs) for child in children)
    assert all(len(child.jobs) <= lightest + 1 for child, _ in shares)

"""Expiry, refresh, failure and waiting. None of it depends on the store."""

import asyncio
import random
import threading
import time
import traceback
from contextvars import ContextVar

import pytest

import tarry
from tarry._cache import single_flight
from tarry._cache.policy import CachePolicy
from tests.cache.helpers import runtime, stats, wait_for_loads, waiting
from tests.support.waiting import until

pytestmark = pytest.mark.logic


@pytest.fixture
def pair(make_app, tmp_path):
    apps = [make_app(f"sqlite:///{tmp_path}/cache.db") for _ in range(2)]
    apps[0].counts()
    return apps


def test_a_value_lasts_for_its_ttl(memory, clock, db):
    doctors = db.cached(memory, ttl=3600)
    assert [doctors(), doctors(), doctors()] == ["old"] * 3
    db.value = "new"
    clock.advance(3500)
    assert [doctors(), doctors()] == ["old"] * 2
    clock.advance(101)
    assert doctors() == "new"


def test_a_local_copy_expires_by_itself(memory, db):
    doctors = db.cached(memory, ttl=0.3)
    assert [doctors(), doctors(), doctors()] == ["old"] * 3
    db.value = "new"
    time.sleep(0.3)
    assert doctors() == "new"


@pytest.mark.parametrize("local", [0, 1 << 20])
def test_stale_serves_the_old_value_during_one_refresh(make_app, db, local):
    app = make_app(max_local_cache_size=local)
    doctors, clock = db.cached(app, stale=300), tarry.testing.Clock(app)
    doctors()
    clock.advance(3601)
    db.value = "new"
    db.hold()
    assert doctors() == "old"
    db.sees(2)
    assert {doctors() for _ in range(50)} == {"old"}
    db.release()
    wait_for_loads(app)
    assert (doctors(), len(db.reads), stats(app).stale_hits) == ("new", 2, 51)

    db.value = "newer"
    clock.advance(3901)
    assert doctors() == "newer"


def test_a_failed_refresh_is_logged_and_the_stale_value_stays(memory, clock, db, caplog):
    doctors = db.cached(memory, stale=300)
    doctors()
    clock.advance(3601)
    db.error = OSError("no database")
    assert doctors() == "old"
    until(lambda: "no database" in caplog.text)
    assert doctors() == "old"


def test_a_refresh_has_its_own_arguments_and_only_the_carried_context(memory, clock):
    tenant, request, seen = ContextVar("tenant"), ContextVar("request", default=None), []
    memory.carry(tenant, str)
    started, go = threading.Event(), threading.Event()

    @memory.cached(60, stale=60, early=0)
    def total(ids: list[int], *more: int, **named: int) -> int:
        if seen:
            started.set()
            go.wait(60)
        seen.append((list(ids), more, named, tenant.get(), request.get()))
        return len(seen)

    tenant.set("north")
    request.set("mine")
    ids = [1]
    assert total(ids, 2, a=3) == 1
    clock.advance(61)
    assert total(ids, 2, a=3) == 1
    started.wait(60)
    ids.clear()
    go.set()
    until(lambda: total([1], 2, a=3) == 2)
    assert seen[1] == ([1], (2,), {"a": 3}, "north", None)


def test_a_loader_that_may_hold_its_callers_session_refreshes_in_line(memory, clock, db, threads):
    @memory.cached(60, stale=60, ignore=["session"], early=0)
    def doctors(session) -> str:
        assert session is threading.current_thread()
        return db.read()

    def call():
        return doctors(threading.current_thread())

    call()
    clock.advance(61)
    db.value = "new"
    db.hold()
    elected = threads.submit(call)
    db.sees(2)
    assert call() == "old"
    db.release()
    assert elected.result() == call() == "new"


def test_early_refresh_follows_xfetch():
    random.seed(1)
    for early, took, left, chance in [(1, 2, 2, 0.368), (2, 2, 2, 0.607), (1, 0.5, 2, 0.018)]:
        policy = CachePolicy(60, {"early": early}, ["early"])
        share = sum(policy.should_refresh_early(left, took) for _ in range(20_000)) / 20_000
        assert share == pytest.approx(chance, abs=0.012)
    assert not any(
        CachePolicy(60, {"early": 0}, ["early"]).should_refresh_early(1e-9, 100)
        for _ in range(1000)
    )


@pytest.mark.parametrize("strict", [False, True])
def test_a_slow_load_is_refreshed_early_and_a_quick_one_is_not(memory, clock, strict):
    loads = []

    @memory.cached(100_000, early=1000, jitter=0, strict=strict)
    def load(seconds: float) -> int:
        time.sleep(seconds)
        loads.append(seconds)
        return loads.count(seconds)

    assert load(0.1) == 1
    clock.advance(99_700)
    assert memory.cache.get_or_load("quick", lambda: 1, ttl=300) == 1
    until(lambda: max(load(0.1) for _ in range(20)) == 2)
    assert stats(memory, load.__module__ + "." + load.__qualname__).misses == 1
    assert {memory.cache.get_or_load("quick", lambda: 2, ttl=300) for _ in range(100)} == {1}


def test_the_shortcut_draws_for_an_early_refresh_too(memory, db, monkeypatch):
    monkeypatch.setattr(CachePolicy, "early_refresh_window", lambda *_: 1e9)
    doctors = db.cached(memory)
    assert [doctors(), doctors(), doctors()] == ["old"] * 3
    db.value, draws = "new", iter([False, True])
    monkeypatch.setattr(CachePolicy, "should_refresh_early", lambda *_: next(draws, False))
    until(lambda: doctors() == "new")
    assert db.reads == ["old", "new"]


def test_jitter_only_shortens():
    ttls = [CachePolicy(100, {}, []).jittered_ttl() for _ in range(2000)]
    assert 90 <= min(ttls) < 91
    assert 99 < max(ttls) <= 100


def test_stale_if_error_covers_a_failure_for_as_long_as_it_says(memory, clock, db):
    doctors = db.cached(memory, stale_if_error=600)
    doctors()
    clock.advance(3601)
    db.error = OSError("down")
    assert doctors() == "old"
    db.hold()
    assert doctors() == "old"  # nobody waits for it to fail a second time
    db.release()
    wait_for_loads(memory)
    clock.advance(600)
    with pytest.raises(OSError, match="down"):
        doctors()


def test_an_invalidated_value_is_not_served_even_on_error(memory, db):
    doctors = db.cached(memory, stale=600, stale_if_error=600, tags=["all"])
    doctors()
    memory.cache.invalidate_tag("all")
    db.error = OSError("down")
    with pytest.raises(OSError, match="down"):
        doctors()


def test_waiters_share_a_failure_and_the_next_call_tries_again(memory, db, threads):
    doctors = db.cached(memory)
    db.error = OSError("down")
    db.hold()
    calls = [threads.submit(doctors) for _ in range(20)]
    until(lambda: waiting(memory) == 19)
    db.release()
    assert {call.exception() for call in calls} == {db.error}
    db.error = None
    assert (doctors(), len(db.reads)) == ("old", 2)


def test_a_failing_loader_is_not_hammered_until_it_is_invalidated(memory, db, monkeypatch):
    monkeypatch.setattr(single_flight, "_MIN_BACKOFF", 100)
    monkeypatch.setattr(single_flight, "_MAX_BACKOFF", 100)
    doctors, depths = db.cached(memory), []
    db.error = OSError("down")
    for _ in range(100):
        with pytest.raises(OSError, match="down") as raised:
            doctors()
        depths.append(len(traceback.extract_tb(raised.tb)))
    assert len(db.reads) == 2
    assert depths[-1] == depths[2]
    db.error = None
    doctors.invalidate()
    assert doctors() == "old"


def test_a_loader_that_recovers_is_tried_again(memory, db):
    doctors = db.cached(memory)
    db.error = OSError("down")

    def succeeds():
        try:
            return doctors()
        except OSError:
            return None

    assert not any(succeeds() for _ in range(5))
    db.error = None
    assert until(succeeds) == "old"


def test_a_failure_hands_the_lease_to_another_process(pair, db, threads, monkeypatch):
    monkeypatch.setattr("tarry._cache.entries.LEASE_SECONDS", 100)
    here, there = (db.cached(app) for app in pair)
    db.error = OSError("down")
    db.hold()
    failing = threads.submit(here)
    db.sees(1)
    db.error = None
    waiter = threads.submit(there)
    until(lambda: waiting(pair[1]))
    db.release()
    assert (type(failing.exception()), waiter.result()) == (OSError, "old")


@pytest.mark.parametrize("where", ["here", "there"])
def test_past_wait_a_caller_gets_the_last_value_or_a_timeout(pair, db, threads, where):
    here, there = (db.cached(app, ttl=0, stale_if_error=600, wait=0.05) for app in pair)
    here("known")
    db.value = "new"
    db.hold()
    loads = [threads.submit(here, dept) for dept in ("known", "unknown")]
    db.sees(3)
    impatient = here if where == "here" else there
    assert impatient("known") == "old"
    with pytest.raises(tarry.LockTimeout, match=r"doctors was still being loaded .* 0\.05 s"):
        impatient("unknown")
    db.release()
    assert [load.result() for load in loads] == ["new", "new"]


def test_a_caller_who_comes_after_an_invalidation_never_gets_the_older_load(pair, db, threads):
    here, there = (db.cached(app, tags=["all"]) for app in pair)
    for dept, change in [("a", here.invalidate), ("b", there.invalidate)]:
        db.value, before = "old", len(db.reads)
        db.hold()
        first = threads.submit(here, dept)
        db.sees(before + 1)
        [flight] = runtime(pair[0]).flights._all()
        db.value = "new"
        change(dept)
        second = threads.submit(here, dept)
        until(lambda: flight.followers or len(db.reads) > before + 1)  # noqa: B023
        db.release()
        assert (first.result(), second.result(), here(dept)) == ("old", "new", "new")


def test_a_loader_does_not_bake_in_a_local_copy_that_is_out_of_date(pair, db, monkeypatch):
    app, other = pair
    monkeypatch.setattr("tarry._cache.runtime._POLL_EVERY", 100)
    monkeypatch.setattr("tarry._cache.runtime._TRUSTED_FOR", 100)
    inner = db.cached(app, tags=["all"])

    @app.cached(3600, tags=["all"])
    def outer() -> str:
        return inner()

    runtime(other).store.publish = lambda *_: None
    assert [inner(), inner(), inner()] == ["old"] * 3
    db.value = "new"
    other.cache.invalidate_tag("all")
    assert inner() == "old"  # as it may be for up to a second
    assert outer() == "new"


def test_refresh_replaces_the_value_without_a_gap(memory, db, threads):
    doctors = db.cached(memory)
    doctors()
    db.value = "new"
    db.hold()
    refresh = threads.submit(doctors.refresh)
    db.sees(2)
    assert doctors() == "old"
    db.release()
    assert refresh.result() == doctors() == "new"
    db.value = "newer"
    assert asyncio.run(doctors.arefresh()) == doctors() == "newer"
    assert len(db.reads) == 3


def test_a_loader_that_asks_for_its_own_key_raises(memory):
    @memory.cached(60, wait=None)
    def depth(n: int) -> int:
        return 0 if n == 0 else 1 + depth(n - 1 if n < 10 else n)

    @memory.cached(60, wait=None)
    async def again() -> int:
        return await asyncio.create_task(again())

    assert depth(5) == 5
    for call in (lambda: depth(10), lambda: asyncio.run(again())):
        with pytest.raises(tarry.ConfigError, match="wait for itself"):
            call()


@pytest.mark.parametrize(("ignore", "expected_loads"), [([], 1), (["session"], 2)])
def test_cancelling_one_caller_affects_no_other(memory, ignore, expected_loads, monkeypatch):
    monkeypatch.setattr("tarry._cache.entries.LEASE_SECONDS", 100)
    loads, go = [], asyncio.Event()

    @memory.cached(60, ignore=ignore)
    async def doctors(session: int = 0) -> str:
        loads.append(1)
        await go.wait()
        return "list"

    async def main():
        first = asyncio.create_task(doctors())
        await asyncio.to_thread(until, lambda: loads)
        second, *rest = [asyncio.create_task(doctors()) for _ in range(5)]
        await asyncio.to_thread(until, lambda: waiting(memory) == 5)
        for task in (first, second):
            task.cancel()
        await asyncio.wait([first, second])
        go.set()
        return await asyncio.gather(*rest)

    assert asyncio.run(main()) == ["list"] * 4
    assert len(loads) == expected_loads


def test_async_functions_refresh_on_their_callers_loop(memory, clock):
    loops = []

    @memory.cached(60, stale=60)
    async def count() -> int:
        loops.append(asyncio.get_running_loop())
        return len(loops)

    async def main():
        assert await count() == 1
        clock.advance(61)
        assert await count() == 1
        await asyncio.to_thread(wait_for_loads, memory)
        assert [await count(), await count.refresh(), await count.arefresh()] == [2, 3, 4]
        await count.ainvalidate()
        assert await count() == 5
        assert set(loops) == {asyncio.get_running_loop()}

    asyncio.run(main())


def test_a_load_on_a_loop_that_stopped_is_given_up(memory):
    loads = []

    @memory.cached(60)
    async def doctors() -> int:
        loads.append(1)
        await asyncio.sleep(100 if len(loads) == 1 else 0)
        return len(loads)

    with asyncio.Runner() as first:
        stranded = first.get_loop().create_task(doctors())
        first.run(asyncio.to_thread(until, lambda: loads))
        assert asyncio.run(doctors()) == 2
        assert not stranded.done()


def test_async_twins(memory):
    cache = memory.cache

    async def load():
        return (1, 2)

    async def main():
        assert await cache.aget_or_load("a", load, ttl=60, type=tuple[int, ...], tags="t") == (1, 2)
        await cache.aset("b", 3, ttl=60)
        assert [await cache.aget("a"), await cache.aget("b")] == [[1, 2], 3]
        await cache.ainvalidate_tag("t")
        await cache.ainvalidate("b")
        assert [await cache.aget("a"), await cache.aget("b")] == [None, None]
        assert [row.name for row in await cache.areport()] == ["*"]

    asyncio.run(main())
    with pytest.raises(tarry.InvalidArgument, match="aget_or_load"):
        cache.get_or_load("c", load, ttl=60)


def test_closing_the_app_ends_its_threads_and_it_can_be_used_again(memory, db):
    before = set(threading.enumerate())
    doctors = db.cached(memory)
    assert set(threading.enumerate()) <= before
    assert [doctors(), doctors(), doctors()] == ["old"] * 3
    memory.close()
    until(lambda: set(threading.enumerate()) <= before)
    doctors.invalidate()
    db.value = "new"
    assert doctors() == "new"


def test_an_idle_process_stops_polling_and_catches_up_later(pair, db, monkeypatch):
    monkeypatch.setattr("tarry._cache.runtime._IDLE_AFTER", 0)
    here, there = (db.cached(app) for app in pair)
    runtime(pair[1]).store.publish = lambda *_: None
    assert [here(dept) for dept in "aaabbb"] == ["old"] * 6
    until(lambda: not runtime(pair[0])._poller.running)
    db.value = "new"
    there.invalidate("a")
    assert [here(dept) for dept in "baa"] == ["old", "new", "new"]


def test_a_burst_of_invalidations_too_long_for_the_feed_empties_the_tier(pair, db, monkeypatch):
    monkeypatch.setattr("tarry._cache.invalidation._RINGS", ["cache/feed/0"])
    monkeypatch.setattr("tarry._cache.invalidation._RING_LENGTH", 2)
    here, there = (db.cached(app) for app in pair)
    runtime(pair[1]).store.publish = lambda *_: None
    assert [here(), here(), here()] == ["old"] * 3
    db.value = "new"
    with runtime(pair[0])._lock:  # between two polls
        for dept in ("cardio", "x", "y"):
            there.invalidate(dept)
    time.sleep(1)
    assert here() == "new"

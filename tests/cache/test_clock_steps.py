"""The cache when the store's clock steps, and when another release shares the store."""

import json

import pytest

from tarry._cache import entries
from tarry._cache.address import CacheAddress, entry_prefix, key_name
from tests.cache.helpers import runtime, stats, waiting
from tests.support.clock_steps import HOUR, edit_records, step_clock, stored
from tests.support.waiting import until

pytestmark = pytest.mark.logic


def put(app, key, value, expires=None):
    app._core.store.transact(lambda tx: tx.put(key, json.dumps(value).encode(), expires))


@pytest.mark.parametrize("step", [-HOUR, HOUR])
def test_a_step_does_not_extend_a_ttl_or_stop_invalidation(memory, db, step):
    doctors = db.cached(memory, ttl=60, tags=["all"])
    assert doctors() == "old"
    step_clock(memory, step)
    db.value = "new"
    assert doctors() == doctors() == "new"
    assert len(db.reads) == 2
    db.value = "newer"
    memory.cache.invalidate_tag("all")
    assert doctors() == "newer"


def test_an_invalidated_value_does_not_return_when_the_clock_does(memory, db):
    doctors = db.cached(memory, ttl=60, tags=["all"])
    doctors()
    step_clock(memory, 3 * HOUR)  # the entry and its tag's version have expired
    memory.cache.invalidate_tag("all")
    step_clock(memory, -3 * HOUR)
    db.value = "new"
    assert doctors() == "new"


def test_a_dead_loaders_lease_ends_after_a_step_back(memory, threads, monkeypatch):
    monkeypatch.setattr(entries, "LEASE_SECONDS", 600)
    expires = memory._core.store.now() + 600
    key = CacheAddress(entry_prefix("*"), key_name("key")).lease
    put(memory, key, {"token": "dead", "expires": expires, "later": 1}, expires)
    call = threads.submit(memory.cache.get_or_load, "key", lambda: "loaded", ttl=60)
    until(lambda: waiting(memory))
    step_clock(memory, -HOUR)
    until(lambda: stored(memory, key)[key]["expires"] < expires)
    assert stored(memory, key)[key]["later"] == 1
    step_clock(memory, 601)
    assert call.result() == "loaded"


def test_a_dead_evictor_does_not_keep_the_cache_full_after_a_step_back(make_app):
    app = make_app(max_cache_size=100_000)
    usage = {"granted": 100_000, "sweeper": "dead", "sweeper_until": app._core.store.now() + 10}
    put(app, "cache/size", usage)
    step_clock(app, -HOUR)
    until(lambda: app.cache.set("key", "value", ttl=60) or app.cache.get("key"))


def test_the_report_keeps_its_counts_and_forgets_them_a_day_after_a_step_back(memory, db):
    doctors = db.cached(memory, strict=True)
    doctors()
    assert stats(memory).misses == 1
    step_clock(memory, -100 * HOUR)
    for misses in (2, 3, 2):
        doctors()
        assert stats(memory).misses == misses
        step_clock(memory, 15 * HOUR)


def test_fields_of_a_later_release_are_kept(memory, monkeypatch):
    monkeypatch.setattr("tarry._cache.invalidation._RINGS", ["cache/feed/0"])
    prefixes = ("cache/feed/", "cache/size", "cache/stamp/", "cache/stats/")

    def use(value):
        memory.cache.set("key", value, ttl=60, tags=["all"])
        assert memory.cache.get("key") == value
        runtime(memory).stats.flush()

    use("small")
    for prefix in prefixes:
        edit_records(memory, prefix, lambda record: record | {"later": 1})
    before = [stored(memory, prefix) for prefix in prefixes]
    use("larger" * 100)
    for prefix, old in zip(prefixes, before, strict=True):
        assert stored(memory, prefix) != old
        assert [it["later"] for it in stored(memory, prefix).values()] == [1]

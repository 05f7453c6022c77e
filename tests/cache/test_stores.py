"""What depends on the store, on each of them."""

import asyncio
import sqlite3
import time

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

import tarry
from tarry._cache import entries, leases, quota
from tarry._cache import runtime as runtime_module
from tarry._core.paging import records
from tarry._stores.sql.sqlite import SQLiteStore
from tarry.testing import drain
from tests.cache.helpers import runtime, stats, wait_for_loads, waiting
from tests.support.redis_servers import RedisServer
from tests.support.waiting import until

SQL = pytest.mark.stores("sqlite", "postgres", "mysql")


@pytest.fixture(autouse=True)
def long_store_timeout(monkeypatch):
    """A loaded test machine must not pass for an outage."""
    monkeypatch.setattr(runtime_module, "STORE_TIMEOUT", 10)


@pytest.fixture
def other(app, url, make_app):
    app.counts()
    return make_app(url)


def test_falsy_values_are_values(app):
    loads = []

    @app.cached(ttl=60, strict=True)
    def pick(index: int) -> int | str | list[int] | None:
        loads.append(index)
        return [None, 0, "", []][index]

    assert [pick(index) for index in [0, 1, 2, 3] * 2] == [None, 0, "", []] * 2
    assert loads == [0, 1, 2, 3]


def test_values_by_key_are_set_read_and_invalidated(app):
    cache = app.cache
    cache.set("doctor:7", ["a"], ttl=60, tags=["doctors"])
    assert cache.get("doctor:7") == cache.get_or_load("doctor:7", list, ttl=60) == ["a"]
    cache.invalidate_tag("doctors")
    assert cache.get("doctor:7", "none") == "none"
    assert cache.get_or_load("doctor:7", lambda: ["b"], ttl=60) == ["b"]
    cache.set("doctor:7", None, ttl=60)
    assert cache.get("doctor:7", "none") is None
    cache.invalidate("doctor:7")
    assert cache.get("doctor:7", "none") == "none"


@pytest.mark.stores("shared")
@pytest.mark.parametrize("during", ["load", "refresh"])
def test_an_invalidation_elsewhere_is_never_undone(app, other, db, threads, during):
    options = {"key": "doctors:{dept}", "tags": ["dept:{dept}"]}
    if during == "refresh":
        options |= {"ttl": 0, "stale": 3600}
    here, there = db.cached(app, **options), db.cached(other, **options)
    changes = {
        "call": lambda dept: there.invalidate(dept),
        "key": lambda dept: other.cache.invalidate(f"doctors:{dept}"),
        "tag": lambda dept: other.cache.invalidate_tag(f"dept:{dept}"),
        "set": lambda dept: other.cache.set(f"doctors:{dept}", "new", ttl=60, tags=f"dept:{dept}"),
    }
    for dept, change in changes.items():
        db.value = "old"
        if during == "refresh":
            here(dept)
        db.hold()
        before = len(db.reads)
        slow = threads.submit(here, dept)
        db.sees(before + 1)
        db.value = "new"
        change(dept)
        changed = time.monotonic()
        db.release()
        assert slow.result() == "old"
        wait_for_loads(app)
        if during == "refresh":  # the value from before the refresh stays until the next poll
            until(lambda changed=changed: runtime(app).tier.polled_at > changed)
        assert (there(dept), here(dept)) == ("new", "new"), dept
        wait_for_loads(app)
        wait_for_loads(other)


@pytest.mark.stores("shared")
def test_other_processes_see_a_change_within_a_second_without_any_notification(app, other, db):
    here, there = db.cached(app, tags=["all"]), db.cached(other, tags=["all"])
    runtime(other).store.publish = lambda *_: None
    assert [here(dept) for dept in "aaabbbccc"] == ["old"] * 9
    db.value = "new"
    there.invalidate("a")
    there.refresh("b")
    time.sleep(1)
    assert [here(dept) for dept in "abc"] == ["new", "new", "old"]
    other.cache.invalidate_tag("all")
    time.sleep(1)
    assert here("c") == "new"


@pytest.mark.stores("shared")
def test_strict_sees_an_invalidation_at_once(app, other, db):
    here, there = db.cached(app, strict=True), db.cached(other, strict=True)
    for db.value in "abc":
        there.invalidate()
        assert here() == here() == db.value
    assert db.reads == ["a", "b", "c"]


@pytest.mark.stores("shared")
def test_a_loader_that_lost_its_lease_stores_nothing(app, other, db, threads, monkeypatch):
    monkeypatch.setattr(entries, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(leases, "_RENEW_EVERY", 100)  # as if its process were paused
    here = db.cached(app)
    db.hold()
    paused = threads.submit(here)
    db.sees(1)
    monkeypatch.undo()

    @other.cached(3600, name="doctors")
    def there(dept: str = "cardio") -> str:
        return "new"

    assert there() == "new"
    db.release()
    assert paused.result() == "old"
    assert here() == "new"


@pytest.mark.stores("sqlite")
def test_a_waiter_does_not_prolong_a_lease(app, other, db, threads, monkeypatch):
    monkeypatch.setattr(entries, "LEASE_SECONDS", 100)
    monkeypatch.setattr(leases, "_RENEW_EVERY", 100)
    db.hold()
    threads.submit(db.cached(app))
    db.sees(1)
    [before] = records(app._core.store, "cache/lease/")
    threads.submit(db.cached(other))
    until(lambda: waiting(other))
    assert [it.expires for it in records(app._core.store, "cache/lease/")] == [before.expires]


@pytest.mark.stores("sqlite", "redis", soak="shared")
def test_waiters_for_any_number_of_keys_make_few_requests(app, other, db, threads):
    here, there = db.cached(app), db.cached(other)
    db.hold()
    calls = [threads.submit(there, str(key)) for key in range(10)]
    db.sees(10)
    calls += [threads.submit(here, str(key % 10)) for key in range(30)]
    until(lambda: waiting(app) == 30)
    requests, store = [], runtime(app).store
    for name in ("read", "scan", "transact", "now"):
        real = getattr(store, name)
        setattr(store, name, lambda *a, real=real, **k: requests.append(1) or real(*a, **k))
    began = time.monotonic()
    time.sleep(1)
    until(lambda: requests)
    assert len(requests) <= 20 * (time.monotonic() - began)
    db.release()
    assert {call.result() for call in calls} == {"old"}
    assert len(db.reads) == 10


@pytest.mark.stores("sqlite", "postgres", "redis")
def test_a_notification_wakes_the_waiters(app, other, db, threads, monkeypatch):
    monkeypatch.setattr(leases, "_POLL_WITH_NOTIFICATIONS", 100)
    here, there = db.cached(app, wait=None), db.cached(other)
    db.hold()
    threads.submit(there)
    db.sees(1)
    waiter = threads.submit(here)
    until(lambda: waiting(app))
    db.release()
    assert waiter.result(30) == "old"


@pytest.fixture
def engine(url):
    engine = create_engine(
        url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    )
    yield engine
    engine.dispose()


@SQL
def test_a_tag_is_invalidated_at_commit_and_not_after_a_rollback(app, other, db, engine):
    here, there = db.cached(app, tags=["all"]), db.cached(other, tags=["all"])
    assert [here(), there()] * 3 == ["old"] * 6
    db.value = "new"
    with engine.connect() as connection:
        for end, expected in ((connection.rollback, "old"), (connection.commit, "new")):
            connection.execute(text("SELECT 1"))
            app.cache.invalidate_tag("all", connection=connection)
            assert [here(), here(), here(), there()] == ["old"] * 4
            end()
            assert here() == expected
    time.sleep(1)
    assert there() == "new"
    until(lambda: not list(records(app._core.store, "cache/note/")))


@SQL
def test_a_load_that_read_before_the_commit_does_not_outlive_it(app, other, db, engine, threads):
    there = db.cached(other, tags=["all"], strict=True)
    with engine.connect() as connection:
        connection.execute(text("SELECT 1"))
        app.cache.invalidate_tag("all", connection=connection)  # a tag that has no version yet
        call = threads.submit(there)
        time.sleep(0.3)
        db.value = "new"
        connection.commit()
    call.result()
    assert there() == "new"


@pytest.mark.stores("sqlite", "postgres")
def test_a_tag_is_invalidated_on_an_async_connection(app, url, db):
    doctors = db.cached(app, tags=["all"])
    address = url.replace("postgresql:", "postgresql+asyncpg:").replace(
        "sqlite:", "sqlite+aiosqlite:"
    )

    async def change():
        engine = create_async_engine(address)
        async with engine.begin() as connection:
            await app.cache.ainvalidate_tag("all", connection=connection)
        await engine.dispose()

    assert doctors() == "old"
    db.value = "new"
    asyncio.run(change())
    assert doctors() == "new"


def test_the_cache_stays_within_its_size_with_no_worker_and_evicts_no_job(url, make_app):
    app = make_app(url, max_cache_size=200_000)
    job = app.task(lambda: 1, name="one").enqueue()
    drain(app)
    store, largest = app._core.store, 0
    app.cache.set("lasting", "x", ttl=86400)
    for number in range(60):
        app.cache.get_or_load(f"row:{number}", lambda: "x" * 10_000, ttl=600, tags=[f"t{number}"])
        largest = max(largest, sum(it.size for it in records(store, "cache/", values=False)))
    assert 100_000 < largest <= 200_000
    assert stats(app, "row:*").unstored == 0
    assert app.cache.get("lasting", strict=True) == "x"
    assert job.result() == 1


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("by", ["writer", "worker"])
def test_expired_entries_are_purged(url, make_app, monkeypatch, by):
    monkeypatch.setattr(runtime_module, "_MAINTAIN_EVERY", 0.05 if by == "writer" else 100)
    monkeypatch.setattr(runtime_module, "_PURGE_EVERY", 0)
    app = make_app("memory://", cache_url=url)
    app.cache.get_or_load("brief", int, ttl=0.2 if by == "writer" else 0)
    database = sqlite3.connect(url.removeprefix("sqlite:///"))
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE '%records'"
    [(table,)] = database.execute(query)

    def rows():
        return database.execute(f"SELECT 1 FROM {table} WHERE name LIKE 'cache/entry/%'").fetchall()

    if by == "worker":
        assert rows()
        with app.worker():
            until(lambda: not rows())
    until(lambda: not rows())
    database.close()


@pytest.mark.stores("shared")
def test_with_a_cache_url_values_go_there_and_alerts_to_the_main_store(url, make_app, db, threads):
    app = make_app("memory://", cache_url=url)
    doctors = db.cached(app)
    db.hold()
    calls = [threads.submit(doctors) for _ in range(25)]
    until(lambda: waiting(app) == 24)
    time.sleep(0.1)
    db.release()
    assert {call.result() for call in calls} == {"old"}
    assert stats(app).peak_waiters == 24
    assert [it.key.split("/")[0] for it in records(app._core.store, "")] == ["alert"]
    assert stats(make_app(url)).entries == 1
    with pytest.raises(tarry.ConfigError, match="cache_url"):
        app.cache.invalidate_tag("all", connection=object())


@pytest.mark.slow
@pytest.mark.stores("redis")
def test_a_nearly_full_redis_keeps_its_memory_for_jobs_and_still_invalidates(kind, make_app):
    with RedisServer("maxmemory 8mb") as server:
        app, value = make_app(server.url), "x" * 200_000
        app.cache.set("kept", "old", ttl=600)
        app.cache.set("replaced", "old", ttl=600)
        for number in range(45):
            assert app.cache.get_or_load(f"big:{number}", lambda: value, ttl=600) == value
        app.cache.set("replaced", value * 5, ttl=600)
        assert app.cache.get("replaced", strict=True) is None
        assert app.cache.get("kept", strict=True) == "old"
        app.cache.invalidate("kept")
        assert app.cache.get("kept", strict=True) is None
        assert app.send("report", {"rows": value}).status().state == "ready"
        assert not runtime(app).down
        for number in range(45):  # counts wait in their process until there is memory for them
            app.cache.invalidate(f"big:{number}")
        assert stats(app, "big:*").unstored > 0
        app.close()


def test_a_value_too_large_for_the_cache_replaces_the_old_one_with_nothing(url, make_app):
    app = make_app(url, max_cache_size=100_000)
    app.cache.set("key", "old", ttl=60)
    app.cache.set("key", "x" * (100_000 // 4 - quota.OVERHEAD), ttl=60)
    assert app.cache.get("key") is None


@pytest.mark.stores("sqlite")
def test_the_cache_and_the_guards_open_no_second_store(url, make_app, db, monkeypatch):
    opened, real = [], SQLiteStore.__init__
    monkeypatch.setattr(SQLiteStore, "__init__", lambda *a, **k: opened.append(real(*a, **k)))
    app = make_app(url, cache_url=url, timeout=60)
    with app.lock("payroll"), app.breaker("central"):
        assert db.cached(app)() == "old"
    assert len(opened) == 1

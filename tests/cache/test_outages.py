"""The store refuses, falls silent, or is locked."""

import asyncio
import contextlib
import sqlite3
import time

import pytest

import tarry
from tarry._cache import load
from tarry._cache import runtime as runtime_module
from tarry._stores.partial_outage import PartDown
from tests.cache.helpers import runtime, waiting
from tests.support.server import free_port
from tests.support.waiting import until


@pytest.mark.parametrize("scheme", ["redis", "postgresql", "mysql"])
def test_with_no_store_each_process_loads_once_and_keeps_it_briefly(
    make_app, db, threads, scheme, monkeypatch, caplog
):
    app = make_app(f"{scheme}://user:password@127.0.0.1:{free_port()}/0", timeout=0.5)
    doctors, strict = db.cached(app), db.cached(app, name="strict", strict=True)
    monkeypatch.setattr(load, "_LOCAL_ONLY_TTL", 100)
    db.hold()
    calls = [threads.submit(doctors) for _ in range(25)]
    until(lambda: waiting(app) == 24)
    db.release()
    assert {call.result() for call in calls} == {doctors()} == {"old"}
    assert len(db.reads) == 1
    assert [strict(), strict(), len(db.reads)] == ["old", "old", 3]
    assert app.cache.get("key", "none") == "none"

    monkeypatch.undo()
    db.value = "new"
    for change in (doctors.invalidate, doctors.refresh, lambda: app.cache.set("a", 1, ttl=1)):
        with pytest.raises(tarry.StoreUnavailable):
            change()
    assert doctors() == "new"  # this process, at least, has dropped its copy
    if scheme == "redis":
        db.value = "newer"
        time.sleep(1)
        assert doctors() == "newer"
    assert caplog.text.count("loading values in each process") == 1


@pytest.mark.stores("server")
def test_a_silent_store_delays_callers_once_and_its_local_copies_are_not_trusted(
    app, url, proxy, make_app, db, monkeypatch
):
    monkeypatch.setattr(runtime_module, "STORE_TIMEOUT", 1)
    app.counts()
    cut_off = make_app(proxy.route(url), timeout=150)
    here, there = db.cached(cut_off), db.cached(app)

    @cut_off.cached(60)
    async def echo(number: int) -> int:
        return number

    async def crowd():
        return await asyncio.gather(*map(echo, range(50)))

    assert there() == "old"
    until(lambda: here() and not runtime(cut_off).down)
    assert here() == here() == "old"
    proxy.silence()
    db.value = "new"
    there.invalidate()
    time.sleep(1)
    began = time.monotonic()
    assert here() == "new"
    assert asyncio.run(crowd()) == list(range(50))
    assert time.monotonic() - began < 30  # and not the app's timeout, nor the cache's for each

    def reaches_every_primary():  # those of a cluster are found to be up one by one
        with contextlib.suppress(PartDown):
            return runtime(cut_off).store.count() is not None

    proxy.restore()
    proxy.cut()
    until(lambda: not runtime(cut_off).down and reaches_every_primary())
    assert here("after") == "new"
    db.value = "newest"
    assert there("after") == "new"


@pytest.mark.stores("redis")
def test_a_value_that_the_store_did_not_confirm_does_not_hide_an_invalidation(
    app, url, proxy, make_app, db, threads, monkeypatch
):
    monkeypatch.setattr(load, "_LOCAL_ONLY_TTL", 100)
    cut_off = make_app(proxy.route(url), timeout=1)
    here = db.cached(cut_off)
    until(lambda: here("warm") and not runtime(cut_off).down)
    db.hold()
    before = len(db.reads)
    slow = threads.submit(here)
    db.sees(before + 1)
    proxy.silence()
    db.value = "new"
    db.cached(app).invalidate()
    db.release()
    assert slow.result() == "old"
    assert here() == "new"


@pytest.mark.stores("redis")
def test_stale_if_error_covers_for_a_database_that_is_also_the_store(url, proxy, make_app, db):
    app = make_app(proxy.route(url), timeout=1)
    doctors = db.cached(app, stale_if_error=3600)
    assert doctors() == "old"
    proxy.silence()
    until(lambda: runtime(app).down)
    db.error = OSError("down")
    assert [doctors(), doctors(), doctors()] == ["old"] * 3
    assert len(db.reads) > 1


@pytest.mark.stores("sqlite")
def test_a_caller_who_holds_the_write_lock_still_gets_an_answer(url, make_app, db):
    app = make_app(url, timeout=0.3)
    doctors = db.cached(app, tags=["all"])
    doctors("warm")
    connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    connection.execute("BEGIN IMMEDIATE")
    db.value = "new"
    assert (doctors("warm"), doctors("cold")) == ("old", "new")
    connection.close()

"""Four real processes of 25 callers each: two with threads, and two with asyncio."""

import sys
import time

import pytest

from tarry._cache import entries
from tarry._cache.address import ENTRIES
from tarry._core.paging import records
from tests.cache.helpers import stats
from tests.support.cluster import wrong_clock
from tests.support.waiting import until

pytestmark = [pytest.mark.crash, pytest.mark.stores("shared")]


class Crowd:
    def __init__(self, cluster):
        self.cluster, self.step = cluster, 0
        cluster.app.counts()
        self.write("1")
        environments = [{}, {}, {"ASYNC": "1"}, {"ASYNC": "1"}]
        if not cluster.url.startswith("sqlite"):  # whose one host has one clock
            environments[1] |= wrong_clock(-7200)
            environments[3] |= wrong_clock(7200)
        self.processes = [
            cluster.start(sys.executable, "-m", "tests.cache.callers", env=env)
            for env in environments
        ]

    def write(self, value):
        (self.cluster.folder / "value").write_text(value)

    def call(self, function, key):
        """Returns once every caller has its answer or is waiting, and the load has begun."""
        self.step += 1
        (self.cluster.folder / "order").write_text(f"{function} {key}")
        self.cluster.open(f"order-{self.step}")
        self.cluster.sees("called", len(self.processes), step=self.step)
        return self.cluster.sees("load", step=self.step)[0]

    def answers(self):
        found = self.cluster.sees("answers", len(self.processes), step=self.step)
        return sorted(value for entry in found for value in entry["values"])

    def finish(self):
        """Let the load end. Returns the distinct answers and the number of loads."""
        self.cluster.open(f"load-{self.step}")
        return set(self.answers()), len(self.cluster.journal("load", step=self.step))

    def age(self, seconds):
        """Bring every entry's expiry forward, as if that much time had passed."""
        store = self.cluster.app._core.store
        found = list(records(store, ENTRIES))

        def decide(tx):
            for record in found:
                header, body = entries._split(record.value)
                header.fresh_until -= seconds
                tx.put(record.key, entries.encode(header) + b"\n" + body, record.expires - seconds)

        store.transact(decide)


@pytest.mark.stores("sqlite", soak="shared")
def test_a_hundred_callers_cause_one_load_whatever_happens(cluster):
    crowd, app = Crowd(cluster), cluster.app

    # Cold, with a loader that is slower than its lease
    crowd.call("lasting", "cold")
    time.sleep(entries.LEASE_SECONDS + 1)
    assert crowd.finish() == ({"1"}, 1)
    row = until(lambda: next((it for it in app.cache.report() if it.misses == 100), None))
    assert (row.loads, row.loads_avoided, row.peak_waiters) == (1, 99, 99)
    assert len(list(records(app._core.store, "alert/"))) == 1

    # At expiry, where everyone waits, and with stale=, where nobody does
    for name, during in (("brief", "2"), ("stale", "1")):
        app.cached(3600, name=name, stale=3600 * (name == "stale"))(lambda key: "1")("expiring")
        crowd.age(3601)
        crowd.write("2")
        crowd.call(name, "expiring")
        if name == "stale":
            assert crowd.answers() == ["1"] * 4
        assert crowd.finish() == ({during}, 1)
    until(lambda: stats(app, "stale").loads == 2)
    assert len(cluster.journal("load", step=crowd.step)) == 1

    # An invalidation in another process, during the load
    crowd.write("3")
    crowd.call("lasting", "raced")
    crowd.write("4")
    app.cache.invalidate_tag("all")
    cluster.open(f"load-{crowd.step}")
    # Only callers in the loader's process, who arrived before it began, may have the old value.
    assert crowd.answers() in (["3", "4", "4", "4"], ["3", "4", "4", "4", "4"])
    assert crowd.finish()[1] == 2

    # The loader is killed
    loader = crowd.call("brief", "killed")["pid"]
    [victim] = [process for process in crowd.processes if process.pid == loader]
    victim.kill()
    crowd.processes.remove(victim)
    cluster.sees("load", 2, step=crowd.step)
    assert crowd.finish() == ({"4"}, 2)


@pytest.mark.stores("sqlite")
def test_a_forked_child_has_a_cache_of_its_own(cluster):
    script = """
import os, threading, time, tarry
app, value = tarry.App(), "old"
@app.cached(3600, name="f")
def f() -> str:
    return value
assert [f(), f(), f()] == ["old"] * 3
read, write = os.pipe()
if os.fork() == 0:
    os.read(read, 1)
    value = "new"
    os._exit(0 if [f(), f(), f()] == ["new"] * 3 else 1)
f.invalidate()
os.write(write, b"x")
assert os.wait()[1] == 0
assert f() == "new"
"""
    process = cluster.start(sys.executable, "-c", script)
    assert process.wait() == 0, process.log()
    assert stats(cluster.app, "f").hits >= 3  # counted as the process ended

"""The report, its advice, the stampede alert and `tarry cache`."""

import contextlib
import json
import time
from datetime import timedelta

import pytest
from click.testing import CliRunner

from tarry._cache import report
from tarry._cli.cache import cache as command
from tarry._core.paging import records
from tests.cache.helpers import stats, waiting
from tests.support.waiting import until

pytestmark = pytest.mark.logic


def pile_up(app, doctors, db, threads, callers, dept="cardio"):
    db.hold()
    calls = [threads.submit(doctors, dept) for _ in range(callers)]
    until(lambda: waiting(app) == callers - 1)
    time.sleep(0.1)
    db.release()
    assert {call.result() for call in calls} == {"old"}


def alerts(app):
    app.cache.report()
    return [json.loads(record.value) for record in records(app._core.store, "alert/")]


def test_a_pile_up_is_counted_explained_and_alerted_once(memory, clock, db, threads):
    doctors = db.cached(memory)
    pile_up(memory, doctors, db, threads, 5, "small")
    assert (alerts(memory), stats(memory).advice) == ([], None)
    pile_up(memory, doctors, db, threads, 30)
    for _ in range(65):
        doctors()
    row = stats(memory)
    assert (row.hits, row.misses, row.hit_ratio) == (65, 35, 0.65)
    assert (row.loads, row.loads_avoided, row.peak_waiters, row.entries) == (2, 33, 29, 2)
    assert row.load_time >= 0.1
    assert row.advice.startswith("29 callers waited for one load: add stale=")
    pile_up(memory, doctors, db, threads, 30, "again")
    [alert] = alerts(memory)
    assert (alert["kind"], alert["subject"]) == ("stampede", "doctors")
    assert "29 callers" in alert["message"]

    clock.advance(timedelta(hours=25))
    doctors()
    row = stats(memory)
    assert (row.misses, row.peak_waiters, row.advice) == (1, 0, None)


def test_keys_that_expire_together_are_found(memory, clock, db):
    aligned = db.cached(memory, stale=300)
    spread = db.cached(memory, name="spread", jitter=0.5)
    for number in range(150):
        for _ in range(2):
            aligned(str(number))
            spread(str(number))
    row = stats(memory)
    assert row.expiring_together >= 20
    assert abs(row.expiring_at - clock.now() - timedelta(hours=1)) < timedelta(minutes=2)
    assert "raise jitter=" in row.advice
    assert stats(memory, "spread").expiring_together < 10
    assert stats(memory, "spread").advice is None


def test_many_entries_are_estimated_from_a_sample(memory, db, monkeypatch):
    monkeypatch.setattr(report, "_SAMPLE", 100)
    doctors = db.cached(memory, jitter=0.5)
    for number in range(300):
        doctors(str(number))
    row = stats(memory)
    assert 240 < row.entries < 360
    assert row.advice.startswith("only 0% of calls hit")


def test_failures_get_advice(memory, db):
    doctors = db.cached(memory)
    db.error = OSError()
    for dept in "abc":
        with contextlib.suppress(OSError):
            doctors(dept)
    assert stats(memory).advice == "3 of 3 loads failed: stale_if_error= would cover for them"


def test_keys_are_reported_by_family_and_cannot_flood_the_report(memory, monkeypatch):
    monkeypatch.setattr("tarry._cache.stats._MAX_FAMILIES", 3)
    for key in ("doctor:1", "doctor:2", "7:1", "plain", "a:1", "b:1", "c:1"):
        memory.cache.get_or_load(key, int, ttl=60)
    rows = [(row.name, row.loads, row.entries) for row in memory.cache.report()]
    assert rows == [("*", 2, 2), ("doctor:*", 2, 2), ("a:*", 1, 1)]


@pytest.mark.parametrize("separate", [False, True])
def test_the_command_reports_and_invalidates_from_the_url_alone(
    make_app, namespace, tmp_path, db, threads, separate
):
    url, cache_url = (f"sqlite:///{tmp_path}/{name}.db" for name in ("main", "cache"))
    app = make_app(url, cache_url=cache_url if separate else None)
    app.counts()

    def run(*flags):
        flags += ("--cache-url", cache_url) * separate
        result = CliRunner().invoke(command, ["--url", url, "--namespace", namespace, *flags])
        assert result.exit_code == 0, result.exception
        return result.output

    app.cache.report()
    assert "Nothing was cached" in run()
    doctors = db.cached(app, key="doctors:{dept}", tags=["dept:{dept}"], strict=True)
    pile_up(app, doctors, db, threads, 25)
    doctors("ent")
    doctors("eye")
    app.cache.report()
    lines = run().splitlines()
    assert lines[1].split()[:4] == ["doctors", "27", "0.0%", "3"]
    assert lines[-1].startswith("doctors: 24 callers waited")
    assert json.loads(run("--json"))[0]["peak_waiters"] == 24

    db.value = "new"
    assert run("--invalidate", "doctors:cardio", "--invalidate-tag", "dept:ent").splitlines() == [
        "Invalidated the key doctors:cardio",
        "Invalidated the tag dept:ent",
    ]
    assert [doctors(dept) for dept in ("cardio", "ent", "eye")] == ["new", "new", "old"]

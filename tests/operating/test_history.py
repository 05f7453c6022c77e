"""The history of counts, waits and durations."""

import random
import time
from datetime import timedelta

import pytest

import tarry
from tarry._jobs.api.history import totals as totals_by
from tarry._jobs.model import statistics
from tarry._jobs.model.statistics import ALL, Histogram, Summary
from tarry._jobs.state.pruning import prune
from tarry.testing import Clock
from tests.support.jobs import totals
from tests.support.waiting import until


def test_workers_count_by_queue_and_by_task(app):
    nap = app.task(lambda: time.sleep(0.05), name="nap", queue="a")
    bad = app.task(lambda: 1 / 0, name="bad", queue="b", attempts=2, backoff=0)
    app.enqueue_many([nap.prepare()] * 6 + [nap.using(queue="b").prepare(), bad.prepare()])
    with app.worker(), app.worker():
        until(lambda: totals(app) == {"succeeded": 7, "failed": 1})

    def counts(period, **subject):
        total = app.history(period, **subject).total
        return total.succeeded, total.failed

    for period in (600, 3600, timedelta(days=1), timedelta(days=7), timedelta(days=30)):
        assert (counts(period), counts(period, queue="b")) == ((7, 2), (1, 2))
        assert (counts(period, task="nap"), counts(period, task="other")) == ((7, 0), (0, 0))
        assert totals_by(app._engine, "task", period)["bad"].failed == 2
    assert app.history(task="nap").total.duration.p50 >= 0.045


@pytest.mark.stores("memory")
def test_a_wait_counts_from_when_the_job_became_due(app):
    tasks = {name: app.task(lambda who: None, name=name) for name in ("plain", "delayed")}
    tasks["fair"] = app.task(lambda who: None, name="fair", fair="who")
    for name, task in tasks.items():
        task.using(delay=3000 if name == "delayed" else None).enqueue("a")
    Clock(app).advance(3600)
    with app.worker():
        until(lambda: totals(app) == {"succeeded": 3})
    waits = {name: app.history(task=name).total.wait.p50 for name in tasks}
    assert waits == pytest.approx({"plain": 3600, "delayed": 600, "fair": 3600}, rel=0.15)


@pytest.mark.logic
def test_percentiles_are_within_a_tenth():
    chance, histogram = random.Random(1), Histogram()
    times = sorted(chance.lognormvariate(0, 2) for _ in range(10_000))
    for seconds in times:
        histogram.note(seconds, 1)
    expected = [times[4999], times[9499], times[9899]]
    assert histogram.percentiles(0.5, 0.95, 0.99) == pytest.approx(expected, rel=0.1)


@pytest.mark.logic
@pytest.mark.stores("memory")
def test_old_buckets_expire_and_tables_agree_with_charts(app):
    store, clock, sizes = app._core.store, Clock(app), []
    for hour in range(0, 24 * 70, 5):
        statistics.report(store, dict.fromkeys([ALL, ("task", "t")], Summary(1)), store.now())
        clock.advance(5 * 3600 + 7)
        if hour % 240 == 0:
            prune(app._engine)
            sizes.append(len(store.scan("history/", 10_000)))
    assert max(sizes[3:]) - min(sizes[3:]) < 10 < sizes[-1] < 250
    for days in (1, 7, 30):
        history = app.history(86400 * days, task="t")
        assert history.total.succeeded == pytest.approx(days * 24 / 5, abs=3)
        assert totals_by(app._engine, "task", 86400 * days)["t"] == history.total
    assert {bucket.has_data for bucket in app.history(86400).buckets} == {True, False}


@pytest.mark.logic
def test_a_period_that_is_not_kept_is_refused(app):
    with pytest.raises(tarry.InvalidArgument, match="30 days"):
        app.history(timedelta(days=31))
    with pytest.raises(tarry.InvalidArgument, match="only one"):
        app.history(queue="a", task="b")

"""When the store's clock steps back, schedules go on, say so, and fire no tick twice."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tarry._cron.fired_ranges import MAX_RANGES, next_unfired, with_tick
from tarry._cron.timing import Timing
from tests.cron.conftest import at

pytestmark = pytest.mark.logic

EVERY_MINUTE = pytest.mark.parametrize("when", [{"every": 60}, {"cron": "* * * * *"}], ids=str)


def run_minutes(cron_app, first, last):
    for minute in range(first, last + 1):
        cron_app.run(at(minutes=minute, seconds=1))


def minutes(cron_app):
    return [(tick - at()).total_seconds() / 60 for tick in cron_app.ticks]


def clock_alerts(cron_app):
    return [alert for alert in cron_app.alerts() if "stepped back" in alert.message]


@pytest.fixture(autouse=True)
def clock_may_move_to_any_time(cron_app):
    def move_to(when):
        cron_app.step_clock_back(seconds=(cron_app.clock.now() - when).total_seconds())

    cron_app.clock.move_to = move_to


@EVERY_MINUTE
@pytest.mark.parametrize("restart", [False, True])
def test_only_ticks_that_never_fired_fire_after_a_step_back(cron_app, when, restart, caplog):
    cron_app.app.schedule("job", cron_app.work, **when)
    cron_app.fire()
    run_minutes(cron_app, 1, 3)
    if restart:
        cron_app.stop()
    cron_app.step_clock_back(minutes=6)
    cron_app.fire()
    assert cron_app.schedules.get("job").next_run == at(minutes=-2)

    run_minutes(cron_app, -2, 5)
    assert minutes(cron_app) == [1, 2, 3, -2, -1, 0, 4, 5]
    (alert,) = cron_app.alerts()
    assert (alert.kind, alert.subject, alert.count) == ("schedule_missed", "job", 1)
    assert "The next tick is 2030-01-06 23:58:00 UTC" in alert.message
    assert restart or "The store's clock stepped back by 6 min" in caplog.text


def test_a_time_of_day_that_comes_again_does_not_fire_again(cron_app):
    cron_app.schedules.add("job", cron_app.work, cron="30 3 * * *")
    cron_app.run(at(hours=3, minutes=30))
    for hours in (3, 3.5, 27.5):
        cron_app.run(at(hours=hours))
    assert cron_app.ticks == [at(hours=3.5), at(hours=27.5)]
    assert "The next tick is 2030-01-08 03:30:00" in clock_alerts(cron_app)[0].message


@EVERY_MINUTE
def test_a_clock_that_was_a_year_ahead_loses_no_tick_when_it_is_corrected(cron_app, when):
    cron_app.schedules.add("job", cron_app.work, **when)
    year = 365 * 1440
    for first, last in ((1, 2), (year, year + 1)):
        run_minutes(cron_app, first, last)
    cron_app.fire(at(minutes=2, seconds=30))
    run_minutes(cron_app, 3, 4)
    assert minutes(cron_app) == [1, 2, year, year + 1, 3, 4]

    cron_app.schedules.add("job", cron_app.work, every=300)
    assert cron_app.schedules.get("job").next_run == at(minutes=5)


def test_catching_up_passes_over_the_ticks_that_fired_before_the_step(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60, catch_up="all", overlap=True)
    run_minutes(cron_app, 1, 2)
    cron_app.fire(at(minutes=-2, seconds=30))
    cron_app.run(at(minutes=4, seconds=1))
    cron_app.run()
    assert minutes(cron_app) == [1, 2, -1, 0, 3, 4]


def test_a_schedule_that_was_made_while_the_clock_was_ahead_starts_earlier(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60)
    cron_app.fire(at(days=-1, seconds=30))
    cron_app.run(at(days=-1, minutes=1))
    assert cron_app.ticks == [at(days=-1, minutes=1)]


def test_a_record_of_the_first_release_repeats_no_tick(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60)
    run_minutes(cron_app, 1, 2)
    store = cron_app.app._core.store
    record = json.loads(store.read(["schedule/job"])["schedule/job"])
    del record["fired"]
    store.transact(lambda tx: tx.put("schedule/job", json.dumps(record).encode()))
    run_minutes(cron_app, -1, 3)
    assert minutes(cron_app) == [1, 2, 3]
    assert len(clock_alerts(cron_app)) == 1


@given(st.lists(st.integers(0, 60)))
def test_the_ranges_never_forget_a_fired_tick(ticks):
    timing, ranges = Timing(every=1), []
    for tick in ticks:
        ranges = with_tick(ranges, timing, tick)
    assert len(ranges) <= MAX_RANGES
    assert all(next_unfired(ranges, timing, after) not in ticks for after in range(-1, 61))

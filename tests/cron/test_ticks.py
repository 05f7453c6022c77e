"""Downtime, overlap and history, on a clock that the tests move."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tarry
from tarry._cron import scheduler
from tarry._cron.catch_up import MAX_CATCH_UP, plan_catch_up
from tarry._cron.records import HISTORY, ScheduleRule
from tarry._cron.timing import Timing
from tarry._jobs.runtime import complete
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tests.cron.conftest import at

pytestmark = pytest.mark.logic

EVERY_MINUTE = pytest.mark.parametrize("when", [{"every": 60}, {"cron": "* * * * *"}], ids=str)


def finish(cron_app, job_id):
    complete.record(
        cron_app.app._engine, [Outcome(job_id, "busy/1", OutcomeKind.SUCCEEDED, result=b"null")]
    )


@EVERY_MINUTE
@pytest.mark.parametrize("overlap", [False, True])
def test_a_thousand_missed_ticks_make_one_job_and_one_alert(cron_app, when, overlap):
    cron_app.schedules.add("job", cron_app.work, overlap=overlap, **when)
    cron_app.run(at(minutes=1000, seconds=30))

    assert cron_app.ticks == [at(minutes=1000)]
    assert cron_app.outcomes("job") == [("missed", 999), ("succeeded", 1)]
    (alert,) = cron_app.alerts()
    assert (alert.kind, alert.subject) == ("schedule_missed", "job")
    assert "missed 999 ticks from 2030-01-07 00:01:00 UTC to 2030-01-07 16:39:00" in alert.message


def test_years_of_missed_seconds_are_not_walked_through(cron_app):
    cron_app.schedules.add("job", cron_app.work, cron="* * * * * *", catch_up="all", overlap=True)
    cron_app.run(at(days=3650))
    assert len(cron_app.ticks) >= MAX_CATCH_UP
    assert cron_app.ticks[0] >= at(days=3650, seconds=-MAX_CATCH_UP)
    assert "1,000 or more ticks" in cron_app.alerts()[0].message


def test_a_tick_that_passed_with_no_worker_runs_once_on_return_and_alerts(cron_app):
    cron_app.app.schedule("nightly", cron_app.work, cron="30 3 * * *")
    cron_app.run()
    cron_app.stop()
    cron_app.clock.move_to(at(hours=3, minutes=30, seconds=3))
    cron_app.run()
    cron_app.stop()
    cron_app.run()
    assert cron_app.ticks == [at(hours=3, minutes=30)]
    (alert,) = cron_app.alerts()
    assert "fired the tick of 2030-01-07 03:30:00 UTC" in alert.message
    assert alert.job_id == cron_app.schedules.get("nightly").last_run.job_id


@EVERY_MINUTE
def test_catch_up_none_drops_what_is_late_and_goes_on(cron_app, when):
    cron_app.schedules.add("job", cron_app.work, catch_up="none", **when)
    cron_app.run(at(minutes=5, seconds=30))
    assert cron_app.ticks == []
    assert cron_app.schedules.get("job").last_missed.count == 5
    cron_app.run(at(minutes=6))
    assert cron_app.ticks == [at(minutes=6)]
    assert cron_app.schedules.get("job").last_missed is None


@EVERY_MINUTE
@pytest.mark.parametrize("overlap", [False, True])
def test_catch_up_all_runs_the_last_hundred_in_order(cron_app, when, overlap):
    cron_app.schedules.add("job", cron_app.work, catch_up="all", overlap=overlap, **when)
    cron_app.fire(at(minutes=150, seconds=5))
    assert cron_app.app.counts()["default"] == {"ready": 100 if overlap else 1}
    assert cron_app.schedules.get("job").state == ("active" if overlap else "catching up")
    cron_app.run()
    assert cron_app.ticks == [at(minutes=minute) for minute in range(51, 151)]
    assert cron_app.outcomes("job") == [("missed", 50)] + [("succeeded", 1)] * 100
    cron_app.run(at(minutes=151))
    assert cron_app.ticks[100:] == [at(minutes=151)]
    assert cron_app.schedules.get("job").state == "active"


def test_ticks_that_come_while_catching_up_wait_their_turn_and_say_so(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=3600, catch_up="all")
    cron_app.fire(at(hours=2, minutes=30))
    stuck = cron_app.claim()
    cron_app.fire(at(hours=3))
    assert "delays 2 ticks" in cron_app.alerts()[-1].message
    finish(cron_app, stuck)
    cron_app.run()
    assert cron_app.ticks == [at(hours=2), at(hours=3)]


def test_a_short_delay_loses_no_tick_where_runs_may_overlap(cron_app):
    cron_app.fire()
    cron_app.clock.move_to(at(minutes=1))
    first = cron_app.schedules.add("job", cron_app.work, every=1, overlap=True).next_run
    cron_app.run(first + timedelta(seconds=3))
    assert cron_app.ticks[:4] == [first + timedelta(seconds=n) for n in range(4)]
    assert cron_app.alerts() == []


def test_a_weekly_schedule_fires_despite_daily_restarts(cron_app):
    for day in range(15):
        today = cron_app.replica()
        today.app.schedule("weekly", today.work, every=timedelta(weeks=1))
        today.run(at(days=day, hours=1))
        today.stop()
        cron_app.ticks += today.ticks
    assert cron_app.ticks == [at(days=3), at(days=10)]


def test_a_tick_is_not_fired_again_once_its_job_is_pruned(cron_app):
    for _ in range(3):
        replica = cron_app.replica()
        replica.app.cron("* * * * *", name="quick", keep=0)(lambda: cron_app.ticks.append(1))
        replica.run()
        replica.run(max(at(minutes=1), cron_app.clock.now() + timedelta(seconds=1)))
        replica.run()
        assert cron_app.app.counts() == {}
    assert cron_app.ticks == [1]
    (tick,) = cron_app.schedules.history("quick")
    assert (tick.outcome, tick.worker, tick.attempt) == ("succeeded", "test", 1)
    assert tick.duration == pytest.approx(
        (tick.finished_at - tick.started_at).total_seconds(), abs=1e-5
    )


def test_a_clock_that_steps_back_repeats_no_tick(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60)
    cron_app.run(at(minutes=1))
    cron_app.app._core.store.dialect.clock_offset -= 30
    cron_app.run()
    cron_app.run(at(minutes=1, seconds=5))
    assert cron_app.ticks == [at(minutes=1)]


def test_ticks_are_skipped_while_the_last_run_is_running(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60)
    cron_app.fire(at(minutes=1))
    running = cron_app.claim()
    for minute in (2, 3, 4):
        cron_app.fire(at(minutes=minute))
    assert cron_app.outcomes("job") == [("running", 1), ("skipped", 3)]
    status = cron_app.schedules.get("job")
    assert (status.last_run.worker, status.last_missed.until) == ("busy", at(minutes=4))
    alert = next(alert for alert in cron_app.alerts() if "skipped" in alert.message)
    assert (alert.kind, alert.job_id) == ("schedule_missed", running)
    with pytest.raises(tarry.InvalidState, match="still running"):
        cron_app.schedules.trigger("job")

    finish(cron_app, running)
    cron_app.run(at(minutes=5))
    assert cron_app.outcomes("job") == [("succeeded", 1), ("skipped", 3), ("succeeded", 1)]


def test_with_overlap_a_running_job_holds_nothing_up(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60, overlap=True)
    cron_app.fire(at(minutes=1))
    cron_app.claim()
    cron_app.run(at(minutes=2))
    assert cron_app.outcomes("job") == [("running", 1), ("succeeded", 1)]


def test_a_run_that_waits_in_line_keeps_its_place_unless_its_queue_has_changed(cron_app):
    cron_app.schedules.add("job", cron_app.work.using(queue="old"), every=60)
    cron_app.fire(at(minutes=1))
    cron_app.fire(at(minutes=2))
    assert cron_app.outcomes("job") == [("ready", 1), ("skipped", 1)]
    cron_app.schedules.add("job", cron_app.work, every=60)
    cron_app.run(at(minutes=3))
    assert cron_app.outcomes("job") == [("cancelled", 1), ("skipped", 1), ("succeeded", 1)]


def test_a_run_awaiting_a_retry_is_replaced_with_an_alert(cron_app):
    @cron_app.app.cron("* * * * *", name="flaky", backoff=[10, 600])
    def flaky():
        raise OSError("upstream is down")

    cron_app.run()
    cron_app.run(at(minutes=1))
    cron_app.run(at(minutes=1, seconds=30))
    waiting = cron_app.schedules.get("flaky").last_run
    assert (waiting.outcome, waiting.attempt) == ("scheduled", 2)
    assert waiting.reason == "OSError: upstream is down"

    cron_app.fire(at(minutes=2))
    assert cron_app.outcomes("flaky") == [("cancelled", 1), ("ready", 1)]
    (alert,) = cron_app.alerts()
    assert alert.job_id == waiting.job_id
    assert "after OSError: upstream is down" in alert.message


def test_a_replayed_run_is_history_and_is_not_overlapped(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60)
    (first,) = cron_app.run(at(minutes=1))
    cron_app.app.job(first.id).replay()
    cron_app.claim()
    cron_app.fire(at(minutes=2))
    assert cron_app.outcomes("job") == [("succeeded", 1), ("running", 1), ("skipped", 1)]


def test_a_job_that_the_store_lost_blocks_nothing(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60)
    cron_app.fire(at(minutes=1))
    lost = cron_app.claim()
    cron_app.app._core.store.transact(lambda tx: tx.remove(tx.jobs[lost]), jobs=[lost])
    cron_app.run(at(minutes=2))
    assert cron_app.ticks == [at(minutes=2)]


def test_a_tick_respects_its_tasks_unique_key(cron_app):
    task = cron_app.app.cron("* * * * *", name="solo", unique=True, overlap=True)(lambda: None)
    cron_app.fire()
    twin = task.enqueue()
    cron_app.fire(at(minutes=1))
    assert twin.id in cron_app.schedules.get("solo").last_missed.reason
    cron_app.run()
    assert len(cron_app.run(at(minutes=2))) == 1


def test_history_is_bounded_and_is_deleted_with_its_schedule(cron_app):
    cron_app.schedules.add("job", cron_app.work, every=60, catch_up="all", overlap=True)
    cron_app.schedules.add("job/2", cron_app.work, cron="@yearly")
    for minutes in (90, 180, 270):
        cron_app.fire(at(minutes=minutes))
    cron_app.run()
    history = cron_app.schedules.history("job")
    assert [tick.at for tick in history] == [at(minutes=270 - n) for n in range(HISTORY)]
    assert {tick.outcome for tick in history} == {"succeeded"}
    assert cron_app.schedules.history("job", 3) == history[:3]
    assert cron_app.schedules.history("job/2") == []

    cron_app.schedules.remove("job")
    cron_app.schedules.remove("job/2")
    assert [r.key for r in cron_app.app._core.store.scan("schedule", 500)] == ["schedule-changes"]
    assert cron_app.run(at(minutes=271)) == []


def test_one_schedule_that_cannot_fire_holds_up_no_other(cron_app, caplog):
    for name in ("a", "b", "c"):
        cron_app.schedules.add(name, cron_app.work.prepare(name), cron="* * * * *", tz="Asia/Tokyo")

    def lose_zone(tx):
        tx.put("schedule/b", tx.records["schedule/b"].replace(b"Asia/Tokyo", b"Mars/Base"))

    cron_app.app._core.store.transact(lose_zone, records=["schedule/b"])
    cron_app.run(at(minutes=1))
    assert cron_app.ticks == ["a", "c"]
    assert "Could not fire schedule b" in caplog.text
    assert "not a known time zone" in cron_app.schedules.all()[1].warnings[0]


def test_workers_that_all_opt_out_of_cron_raise_the_alarm_once(cron_app, monkeypatch):
    cron_app.app.schedule("job", cron_app.work, every=3600)
    cron_app.fire(cron=False)
    cron_app.fire(at(hours=1, minutes=2))
    assert cron_app.alerts() == []  # it has only just started, and so may others have
    monkeypatch.setattr(scheduler, "OVERDUE_AFTER", 0.0)
    for minutes in (5, 30, 50):
        cron_app.fire(at(hours=1, minutes=minutes))
    (alert,) = cron_app.alerts()
    assert "--no-cron" in alert.message
    assert cron_app.app.counts() == {}
    assert cron_app.schedules.get("job").state == "overdue"


@given(
    every=st.floats(0.1, 1e6),
    shift=st.integers(0, 10**6),
    start=st.floats(1e9, 4e9),
    ticks=st.integers(0, 300),
    catch_up=st.sampled_from(["latest", "all", "none"]),
    overlap=st.booleans(),
)
def test_every_due_tick_is_either_run_or_missed(every, shift, start, ticks, catch_up, overlap):
    timing = Timing.of(None, every, None)
    due = [timing.next(start)]
    for _ in range(ticks):
        due.append(timing.next(due[-1]))
    rule = ScheduleRule("task", "queue", timing, 0, shift / 1000, catch_up, overlap)
    now = due[-1] + rule.offset + (0.01 if ticks else 0)

    run, missed, _ = plan_catch_up(rule, due[0], now, now - 10)

    assert len(set(due)) == len(due)
    assert [*(timing.between(*missed) if missed else ()), *run] == due
    assert (timing.count(*missed) if missed else 0) + len(run) == len(due)
    assert len(run) <= (MAX_CATCH_UP if catch_up == "all" or overlap else 1)

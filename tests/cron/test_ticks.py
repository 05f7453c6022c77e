"""Downtime, overlap and history, on a clock that the tests move."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tarry
from tarry._cron import scheduler
from tarry._cron.catching_up import MAX_CATCH_UP, plan
from tarry._cron.records import HISTORY, Rule
from tarry._cron.timing import Timing
from tarry._jobs import outcomes
from tarry._jobs.outcomes import Kind, Outcome
from tests.cron.conftest import at

EVERY_MINUTE = pytest.mark.parametrize("when", [{"every": 60}, {"cron": "* * * * *"}], ids=str)


def finish(world, job_id):
    outcomes.record(world.app._engine, [Outcome(job_id, "busy/1", Kind.SUCCEEDED, result=b"null")])


@EVERY_MINUTE
@pytest.mark.parametrize("overlap", [False, True])
def test_a_thousand_missed_ticks_make_one_job_and_one_alert(world, when, overlap):
    world.schedules.add("job", world.work, overlap=overlap, **when)
    world.run(at(minutes=1000, seconds=30))

    assert world.ticks == [at(minutes=1000)]
    assert world.outcomes("job") == [("missed", 999), ("succeeded", 1)]
    (alert,) = world.alerts()
    assert (alert.kind, alert.subject) == ("schedule_missed", "job")
    assert "missed 999 ticks from 2030-01-07 00:01:00 UTC to 2030-01-07 16:39:00" in alert.message


def test_years_of_missed_seconds_are_not_walked_through(world):
    world.schedules.add("job", world.work, cron="* * * * * *", catch_up="all", overlap=True)
    world.run(at(days=3650))
    assert len(world.ticks) >= MAX_CATCH_UP
    assert world.ticks[0] >= at(days=3650, seconds=-MAX_CATCH_UP)
    assert "1,000 or more ticks" in world.alerts()[0].message


def test_a_tick_that_passed_with_no_worker_runs_once_on_return_and_alerts(world):
    world.app.schedule("nightly", world.work, cron="30 3 * * *")
    world.run()
    world.stop()
    world.clock.move_to(at(hours=3, minutes=30, seconds=3))
    world.run()
    world.stop()
    world.run()
    assert world.ticks == [at(hours=3, minutes=30)]
    (alert,) = world.alerts()
    assert "fired the tick of 2030-01-07 03:30:00 UTC" in alert.message
    assert alert.job_id == world.schedules.get("nightly").last_run.job_id


@EVERY_MINUTE
def test_catch_up_none_drops_what_is_late_and_goes_on(world, when):
    world.schedules.add("job", world.work, catch_up="none", **when)
    world.run(at(minutes=5, seconds=30))
    assert world.ticks == []
    assert world.schedules.get("job").last_missed.count == 5
    world.run(at(minutes=6))
    assert world.ticks == [at(minutes=6)]
    assert world.schedules.get("job").last_missed is None


@EVERY_MINUTE
@pytest.mark.parametrize("overlap", [False, True])
def test_catch_up_all_runs_the_last_hundred_in_order(world, when, overlap):
    world.schedules.add("job", world.work, catch_up="all", overlap=overlap, **when)
    world.fire(at(minutes=150, seconds=5))
    assert world.app.counts()["default"] == {"ready": 100 if overlap else 1}
    assert world.schedules.get("job").state == ("active" if overlap else "catching up")
    world.run()
    assert world.ticks == [at(minutes=minute) for minute in range(51, 151)]
    assert world.outcomes("job") == [("missed", 50)] + [("succeeded", 1)] * 100
    world.run(at(minutes=151))
    assert world.ticks[100:] == [at(minutes=151)]
    assert world.schedules.get("job").state == "active"


def test_ticks_that_come_while_catching_up_wait_their_turn_and_say_so(world):
    world.schedules.add("job", world.work, every=3600, catch_up="all")
    world.fire(at(hours=2, minutes=30))
    stuck = world.claim()
    world.fire(at(hours=3))
    assert "holds back 2 ticks" in world.alerts()[-1].message
    finish(world, stuck)
    world.run()
    assert world.ticks == [at(hours=2), at(hours=3)]


def test_a_hiccup_loses_no_tick_where_runs_may_overlap(world):
    world.fire()
    world.clock.move_to(at(minutes=1))
    first = world.schedules.add("job", world.work, every=1, overlap=True).next_run
    world.run(first + timedelta(seconds=3))
    assert world.ticks[:4] == [first + timedelta(seconds=n) for n in range(4)]
    assert world.alerts() == []


def test_a_weekly_schedule_fires_despite_daily_restarts(world):
    for day in range(15):
        today = world.replica()
        today.app.schedule("weekly", today.work, every=timedelta(weeks=1))
        today.run(at(days=day, hours=1))
        today.stop()
        world.ticks += today.ticks
    assert world.ticks == [at(days=3), at(days=10)]


def test_a_tick_is_not_fired_again_once_its_job_is_pruned(world):
    for _ in range(3):
        replica = world.replica()
        replica.app.cron("* * * * *", name="quick", keep=0)(lambda: world.ticks.append(1))
        replica.run()
        replica.run(max(at(minutes=1), world.clock.now() + timedelta(seconds=1)))
        replica.run()
        assert world.app.counts() == {}
    assert world.ticks == [1]
    (tick,) = world.schedules.history("quick")
    assert (tick.outcome, tick.worker, tick.attempt) == ("succeeded", "test", 1)
    assert tick.duration == pytest.approx(
        (tick.finished_at - tick.started_at).total_seconds(), abs=1e-5
    )


def test_a_clock_that_steps_back_repeats_no_tick(world):
    world.schedules.add("job", world.work, every=60)
    world.run(at(minutes=1))
    world.app._core.store.dialect.clock_offset -= 30
    world.run()
    world.run(at(minutes=1, seconds=5))
    assert world.ticks == [at(minutes=1)]


def test_ticks_are_skipped_while_the_last_run_is_running(world):
    world.schedules.add("job", world.work, every=60)
    world.fire(at(minutes=1))
    running = world.claim()
    for minute in (2, 3, 4):
        world.fire(at(minutes=minute))
    assert world.outcomes("job") == [("running", 1), ("skipped", 3)]
    status = world.schedules.get("job")
    assert (status.last_run.worker, status.last_missed.until) == ("busy", at(minutes=4))
    alert = next(alert for alert in world.alerts() if "skipped" in alert.message)
    assert (alert.kind, alert.job_id) == ("schedule_missed", running)
    with pytest.raises(tarry.InvalidState, match="still running"):
        world.schedules.trigger("job")

    finish(world, running)
    world.run(at(minutes=5))
    assert world.outcomes("job") == [("succeeded", 1), ("skipped", 3), ("succeeded", 1)]


def test_with_overlap_a_running_job_holds_nothing_up(world):
    world.schedules.add("job", world.work, every=60, overlap=True)
    world.fire(at(minutes=1))
    world.claim()
    world.run(at(minutes=2))
    assert world.outcomes("job") == [("running", 1), ("succeeded", 1)]


def test_a_run_that_waits_in_line_keeps_its_place_unless_its_queue_has_changed(world):
    world.schedules.add("job", world.work.using(queue="old"), every=60)
    world.fire(at(minutes=1))
    world.fire(at(minutes=2))
    assert world.outcomes("job") == [("ready", 1), ("skipped", 1)]
    world.schedules.add("job", world.work, every=60)
    world.run(at(minutes=3))
    assert world.outcomes("job") == [("cancelled", 1), ("skipped", 1), ("succeeded", 1)]


def test_a_run_awaiting_a_retry_is_replaced_and_someone_is_told(world):
    @world.app.cron("* * * * *", name="flaky", backoff=[10, 600])
    def flaky():
        raise OSError("upstream is down")

    world.run()
    world.run(at(minutes=1))
    world.run(at(minutes=1, seconds=30))
    waiting = world.schedules.get("flaky").last_run
    assert (waiting.outcome, waiting.attempt) == ("scheduled", 2)
    assert waiting.reason == "OSError: upstream is down"

    world.fire(at(minutes=2))
    assert world.outcomes("flaky") == [("cancelled", 1), ("ready", 1)]
    (alert,) = world.alerts()
    assert alert.job_id == waiting.job_id
    assert "after OSError: upstream is down" in alert.message


def test_a_replayed_run_is_history_and_is_not_overlapped(world):
    world.schedules.add("job", world.work, every=60)
    (first,) = world.run(at(minutes=1))
    world.app.job(first.id).replay()
    world.claim()
    world.fire(at(minutes=2))
    assert world.outcomes("job") == [("succeeded", 1), ("running", 1), ("skipped", 1)]


def test_a_job_that_the_store_lost_blocks_nothing(world):
    world.schedules.add("job", world.work, every=60)
    world.fire(at(minutes=1))
    lost = world.claim()
    world.app._core.store.transact(lambda tx: tx.remove(tx.jobs[lost]), jobs=[lost])
    world.run(at(minutes=2))
    assert world.ticks == [at(minutes=2)]


def test_a_tick_respects_its_tasks_unique_key(world):
    task = world.app.cron("* * * * *", name="solo", unique=True, overlap=True)(lambda: None)
    world.fire()
    twin = task.enqueue()
    world.fire(at(minutes=1))
    assert twin.id in world.schedules.get("solo").last_missed.reason
    world.run()
    assert len(world.run(at(minutes=2))) == 1


def test_history_is_bounded_and_goes_with_its_schedule(world):
    world.schedules.add("job", world.work, every=60, catch_up="all", overlap=True)
    world.schedules.add("job/2", world.work, cron="@yearly")
    for minutes in (90, 180, 270):
        world.fire(at(minutes=minutes))
    world.run()
    history = world.schedules.history("job")
    assert [tick.at for tick in history] == [at(minutes=270 - n) for n in range(HISTORY)]
    assert {tick.outcome for tick in history} == {"succeeded"}
    assert world.schedules.history("job", 3) == history[:3]
    assert world.schedules.history("job/2") == []

    world.schedules.remove("job")
    world.schedules.remove("job/2")
    assert [r.key for r in world.app._core.store.scan("schedule", 500)] == ["schedule-changes"]
    assert world.run(at(minutes=271)) == []


def test_one_schedule_that_cannot_fire_holds_up_no_other(world, caplog):
    for name in ("a", "b", "c"):
        world.schedules.add(name, world.work.prepare(name), cron="* * * * *", tz="Asia/Tokyo")

    def lose_zone(tx):
        tx.put("schedule/b", tx.records["schedule/b"].replace(b"Asia/Tokyo", b"Mars/Base"))

    world.app._core.store.transact(lose_zone, records=["schedule/b"])
    world.run(at(minutes=1))
    assert world.ticks == ["a", "c"]
    assert "Could not fire schedule b" in caplog.text
    assert "not a known time zone" in world.schedules.all()[1].warnings[0]


def test_workers_that_all_opt_out_of_cron_raise_the_alarm_once(world, monkeypatch):
    world.app.schedule("job", world.work, every=3600)
    world.fire(cron=False)
    world.fire(at(hours=1, minutes=2))
    assert world.alerts() == []  # it has only just started, and so may others have
    monkeypatch.setattr(scheduler, "OVERDUE_AFTER", 0.0)
    for minutes in (5, 30, 50):
        world.fire(at(hours=1, minutes=minutes))
    (alert,) = world.alerts()
    assert "--no-cron" in alert.message
    assert world.app.counts() == {}
    assert world.schedules.get("job").state == "overdue"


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
    rule = Rule("task", "queue", timing, 0, shift / 1000, catch_up, overlap)
    now = due[-1] + rule.offset + (0.01 if ticks else 0)

    run, missed, _ = plan(rule, due[0], now, now - 10)

    assert len(set(due)) == len(due)
    assert [*(timing.between(*missed) if missed else ()), *run] == due
    assert (timing.count(*missed) if missed else 0) + len(run) == len(due)
    assert len(run) <= (MAX_CATCH_UP if catch_up == "all" or overlap else 1)

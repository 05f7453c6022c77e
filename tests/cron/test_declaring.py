import asyncio
import logging
from contextvars import ContextVar
from datetime import UTC, timedelta

import pytest

import tarry
from tarry._cron import timeline
from tarry.testing import Clock, drain
from tests.cron.conftest import START, at

pytestmark = pytest.mark.logic


def test_a_cron_task_runs_at_its_local_time_and_stays_a_task(cron_app):
    @cron_app.app.cron("30 3 * * *", tz="Asia/Bangkok", name="nightly", queue="slow", priority=7)
    async def nightly() -> str:
        return str(tarry.current().tick)

    assert cron_app.run() == []
    assert cron_app.run(at(hours=20, minutes=29, seconds=50)) == []
    (ran,) = cron_app.run(at(hours=20, minutes=30))
    assert (ran.queue, ran.priority, ran.result) == ("slow", 7, "2030-01-07 20:30:00+00:00")
    assert cron_app.run(at(hours=21)) == []

    job = nightly.enqueue()
    cron_app.run()
    assert job.result() == "None"
    status = cron_app.schedules.get("nightly")
    assert status.sentence == "At 03:30 every day (Asia/Bangkok)"
    assert (status.next_run, status.in_code) == (at(days=1, hours=20, minutes=30), True)
    assert cron_app.alerts() == []


def test_declaring_opens_no_store():
    app = tarry.App("memory://")
    task = app.cron("@daily", name="t")(lambda: None)
    app.schedule("again", task.prepare(), every=5)
    app.on_alert(lambda alert: None)
    assert app._core.opened is None


def test_the_test_clock_fires_schedules_with_no_earlier_drain():
    app = tarry.App("memory://")
    app.cron("@hourly", name="hourly")(lambda: None)
    clock = Clock(app)
    clock.move_to(at(minutes=30))
    clock.advance(timedelta(minutes=30))
    assert drain(app) == []
    assert [status.task for status in drain(app, cron=True)] == ["hourly"]
    assert drain(app, cron=True) == []


def test_a_daily_job_fires_once_on_each_day_that_the_clocks_change(cron_app):
    cron_app.app.schedule("berlin", cron_app.work, cron="30 2 * * *", tz="Europe/Berlin")
    cron_app.schedules.pause("berlin")
    for month, day in ((3, 30), (10, 26)):
        eve = START.replace(month=month, day=day, hour=12)
        cron_app.clock.move_to(eve)
        cron_app.schedules.resume("berlin")
        for half_hours in range(1, 49):
            cron_app.run(eve + timedelta(minutes=30 * half_hours))
        cron_app.schedules.pause("berlin")
    assert [f"{tick:%m-%d %H:%M}" for tick in cron_app.ticks] == ["03-31 01:00", "10-27 00:30"]


def test_a_task_can_have_several_schedules(cron_app):
    @cron_app.app.cron("0 12 * * *", name="noon")
    @cron_app.app.cron("0 6 * * *", name="report")
    def report(): ...

    assert [(s.name, s.task) for s in cron_app.schedules.all()] == [
        ("noon", "report"),
        ("report", "report"),
    ]
    with pytest.raises(tarry.ConfigError, match="two schedules are named 'report'"):
        cron_app.app.cron("0 18 * * *")(report)
    with pytest.raises(tarry.ConfigError, match="a task already: give queue="):
        cron_app.app.cron("0 18 * * *", name="evening", queue="q")(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either cron= or every="),
        ({"cron": "@daily", "every": 5}, "either cron= or every="),
        ({"cron": "61 * * * *"}, "minute field"),
        ({"cron": "@daily", "tz": "Asia/Bangkock"}, "did you mean 'Asia/Bangkok'"),
        ({"cron": tarry.Cron("@daily"), "tz": "Asia/Tokyo"}, "its own zone"),
        ({"every": 0}, "at least 0.1 s"),
        ({"every": float("nan")}, "every must be"),
        ({"every": "5m"}, "seconds or a timedelta"),
        ({"every": 5, "tz": "Asia/Tokyo"}, "no time zone"),
        ({"every": 5, "spread": -1}, "spread must be"),
        ({"every": 5, "catch_up": True}, "catch_up must be"),
        ({"every": 5, "overlap": "no"}, "overlap must be"),
        ({"every": 5, "timezone": "UTC"}, "no option 'timezone'"),
    ],
)
def test_options_that_cannot_work_are_refused(cron_app, options, message):
    for declare in (cron_app.app.schedule, cron_app.schedules.add):
        with pytest.raises(tarry.TarryError, match=message):
            declare("bad", cron_app.work, **options)
    assert cron_app.schedules.all() == []


def test_calls_that_cannot_repeat_are_refused(cron_app):
    app, work = cron_app.app, cron_app.work

    @app.task
    def load(file: tarry.File): ...

    refused = {
        "missing a required argument: 'file'": load,
        "can't hold a File": load.prepare(app.files.save(b"x")),
        "can't have at": work.using(at=START),
        "can't have after": work.using(after=work.enqueue()).prepare(),
        "can't have a datetime for expires": work.using(expires=START),
        "takes a task or a call": print,
        "another app": cron_app.replica().work,
    }
    for message, call in refused.items():
        with pytest.raises(tarry.InvalidArgument, match=message):
            app.schedule("bad", call, every=5)
    with pytest.raises(tarry.InvalidCron, match="a str like"):
        app.cron(lambda: None)


def test_a_task_with_a_faulty_annotation_stops_no_other_schedule(cron_app):
    @cron_app.app.cron("* * * * *", attempts=1)
    def broken(limit: "Nowhere" = 1): ...  # noqa: F821

    cron_app.app.schedule("fine", cron_app.work, every=60)
    cron_app.run()
    cron_app.run(at(minutes=1))
    assert cron_app.ticks == [at(minutes=1)]


def test_a_misread_expression_warns_once_at_worker_start(cron_app, caplog):
    cron_app.app.schedule("sync", cron_app.work, cron="* 1 * * * *")
    with caplog.at_level(logging.WARNING, "tarry"):
        cron_app.fire()
        cron_app.fire()
    (line,) = caplog.messages
    assert line.startswith("Schedule sync (* 1 * * * *): ")
    assert "burst of 60 runs" in line
    assert "burst of 60 runs" in cron_app.schedules.get("sync").warnings[0]


def test_spread_is_a_stable_delay_that_leaves_the_tick_alone(cron_app):
    other = cron_app.replica()
    for each in (cron_app, other):
        for number in range(50):
            each.app.schedule(f"push-{number}", each.work, every=3600, spread=600)
    cron_app.clock.move_to(at(minutes=30))
    times = [status.next_run for status in cron_app.schedules.all()]
    assert times == [status.next_run for status in other.schedules.all()]
    assert all(at(hours=1) <= time < at(hours=1, minutes=10) for time in times)
    assert len({time.minute for time in times}) >= 8

    cron_app.run()
    middle = at(hours=1, minutes=5)
    cron_app.run(middle)
    early = sum(time <= middle for time in times)
    assert (
        0 < early <= len(cron_app.ticks) <= sum(time <= cron_app.clock.now() for time in times) < 50
    )
    assert set(cron_app.ticks) == {at(hours=1)}


def test_a_run_time_schedule_keeps_its_adders_context_and_is_encrypted():
    app = tarry.App("memory://", encryption_keys=["k" * 32])
    tenant, seen = ContextVar("tenant", default="nobody"), []
    app.carry(tenant, str)
    work = app.task(name="work")(lambda secret="": seen.append((secret, tenant.get())))
    tenant.set("north")
    app.schedule("shared", work, every=60)
    app.schedules.add("own", work.prepare("hunter2"), every=60)
    tenant.set("south")
    keyless = tarry.App("memory://")
    keyless._core.opened = store = app._core.store

    app.schedules.trigger("shared")
    keyless.schedules.trigger("own")
    drain(app)

    assert seen == [("", "nobody"), ("hunter2", "north")]
    calls = [record.value for record in store.scan("schedule-call/", 10)]
    assert len(calls) == 2
    assert not any(b"eyJhcmdz" in call or b"args" in call for call in calls)  # base64 of {"args


def test_every_method_has_an_async_form(cron_app):
    async def use(schedules):
        await schedules.aadd("job", cron_app.work, every=60)
        await schedules.apause("job")
        assert (await schedules.aget("job")).paused
        await schedules.aresume("job")
        job = await schedules.atrigger("job")
        assert [tick.job_id for tick in await schedules.ahistory("job")] == [job.id]
        await schedules.aremove("job")
        assert await schedules.aall() == []

    asyncio.run(use(cron_app.schedules))


def test_schedules_on_the_same_minute_are_pointed_out(cron_app):
    add = cron_app.schedules.add
    add("a", cron_app.work, cron="30 3 * * *")
    add("b", cron_app.work, cron="20 30 10 * * *", tz="Asia/Bangkok")
    add("c", cron_app.work, cron="30 * * * *")
    add("alone", cron_app.work, cron="31 3 * * *")
    add("frequent", cron_app.work, every=60)
    add("paused", cron_app.work, cron="30 3 * * *")
    add("monthly", cron_app.work, cron="@monthly")
    add("monthly too", cron_app.work, cron="0 0 1 * *")
    cron_app.schedules.pause("paused")

    groups = timeline.same_minute_groups(cron_app.schedules.all(), cron_app.clock.now())

    assert groups == [
        (at(hours=3, minutes=30), ["a", "b", "c"]),
        (START.replace(month=2, day=1, tzinfo=UTC), ["monthly", "monthly too"]),
    ]
    hourly = timeline.runs(cron_app.schedules.get("c"), START, at(days=1), 100)
    assert hourly == [at(hours=hour, minutes=30) for hour in range(24)]

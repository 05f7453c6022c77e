"""A task that is renamed with `aliases=` keeps its schedules."""

import pytest

import tarry
from tests.cron.conftest import at

pytestmark = pytest.mark.logic


def deploy(cron_app, name, *aliases, start=True):
    """A process whose code has one cron task of this name."""
    replica = cron_app.replica()

    @replica.app.cron("* * * * *", name=name, aliases=aliases)
    def work() -> None:
        cron_app.ticks.append((name, tarry.current().tick.minute))

    if start:
        replica.fire()
    return replica


def names(replica):
    return [(status.name, status.task) for status in replica.schedules.all()]


def test_the_pause_and_the_history_follow_the_new_name(cron_app):
    old = deploy(cron_app, "old")
    old.run(at(minutes=1))
    old.schedules.pause("old")
    old.stop()

    new = deploy(cron_app, "new", "old", start=False)
    assert names(new) == [("new", "new")]  # even before a worker has the new code
    assert new.run(at(minutes=2)) == []
    assert names(cron_app) == [("new", "new")]  # in a process without the code
    assert cron_app.schedules.get("new").paused

    cron_app.schedules.resume("new")
    new.run(at(minutes=3))
    assert cron_app.ticks == [("old", 1), ("new", 3)]
    assert cron_app.outcomes("new") == [("succeeded", 1), ("paused", 1), ("succeeded", 1)]


def test_a_rolling_deploy_and_its_rollback_fire_each_tick_once(cron_app):
    old, new = deploy(cron_app, "old"), deploy(cron_app, "new", "old")
    old.fire(at(minutes=1))
    new.run()
    new.stop()
    old.fire()
    old.run(at(minutes=2))
    assert cron_app.ticks == [("new", 1), ("old", 2)]
    assert names(cron_app) == [("old", "old")]


@pytest.mark.parametrize("running", [True, False])
def test_a_run_under_the_old_name_is_not_overlapped_or_replaced(cron_app, running):
    old = deploy(cron_app, "old")
    old.fire(at(minutes=1))
    old.stop()
    if running:
        old.claim()
    new = deploy(cron_app, "new", "old")
    new.fire(at(minutes=2))
    assert new.outcomes("new") == [("running" if running else "ready", 1), ("skipped", 1)]
    assert [alert.subject for alert in new.alerts()] == ["new"]


def test_the_schedule_outlasts_the_alias_and_a_second_rename(cron_app):
    for minute, code in enumerate([["a"], ["b", "a"], ["b"], ["c", "b"], ["a", "c"]], 1):
        replica = deploy(cron_app, *code)
        replica.run(at(minutes=minute))
        replica.stop()
        assert names(cron_app) == [(code[0], code[0])]
        assert cron_app.outcomes(code[0]) == [("succeeded", 1)] * minute


def test_a_schedule_added_at_run_time_runs_the_renamed_task(cron_app):
    cron_app.schedules.add("work", cron_app.work, every=3600)
    cron_app.fire(at(hours=1))
    new = cron_app.replica()
    new.app._engine.tasks.clear()
    new.app.cron("@yearly", name="labour", aliases=["work"])(lambda: None)
    assert [job.state for job in new.run()] == ["succeeded"]
    assert [job.task for job in new.run(at(hours=2))] == ["labour"]
    assert names(new) == [("labour", "labour"), ("work", "labour")]


@pytest.mark.parametrize("scheduled_as", ["old", "new"])
def test_a_tick_is_skipped_while_a_unique_job_waits_under_the_other_name(cron_app, scheduled_as):
    new = cron_app.replica()
    tasks = {
        "old": (cron_app, cron_app.app.task(name="old", unique=True)(lambda: None)),
        "new": (new, new.app.task(name="new", aliases=["old"], unique=True)(lambda: None)),
    }
    owner, scheduled = tasks.pop(scheduled_as)
    owner.schedules.add("job", scheduled, every=60)
    job = tasks.popitem()[1][1].enqueue()
    new.fire(at(minutes=1))
    assert f"unique, and job {job.id}" in new.schedules.get("job").last_missed.reason

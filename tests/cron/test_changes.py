"""Deploys, and changes at run time, as other replicas see them."""

import pytest

import tarry
from tests.cron.conftest import at

pytestmark = pytest.mark.logic


def deploy(cron_app, label, name="job", **when):
    replica = cron_app.replica()
    replica.ticks = cron_app.ticks
    replica.app.schedule(name, replica.work.prepare(label), **(when or {"every": 60}))
    replica.fire()
    return replica


def test_pause_resume_and_trigger_reach_a_running_replica(cron_app):
    replica = deploy(cron_app, "ran")
    cron_app.schedules.pause("job")
    replica.run(at(minutes=3))
    assert cron_app.ticks == []
    assert (cron_app.schedules.get("job").state, cron_app.schedules.get("job").next_run) == (
        "paused",
        None,
    )

    job = cron_app.schedules.trigger("job")
    replica.run()
    assert job.status().state == "succeeded"
    assert cron_app.schedules.get("job").last_run.triggered

    cron_app.schedules.resume("job")
    cron_app.schedules.resume("job")
    assert replica.run() == []
    replica.run(at(minutes=4))
    assert cron_app.outcomes("job") == [("succeeded", 1), ("paused", 3), ("succeeded", 1)]
    assert replica.alerts() == []


def test_a_pause_outlasts_deploys_and_can_come_before_the_first_worker(cron_app):
    cron_app.app.schedule("job", cron_app.work, every=60)
    assert cron_app.schedules.get("job").state == "new"
    assert cron_app.app._core.store.scan("", 10) == []  # looking wrote nothing
    cron_app.schedules.pause("job")
    assert deploy(cron_app, "new", every=30).run(at(minutes=5)) == []
    assert cron_app.schedules.get("job").paused


def test_a_rolling_deploy_switches_to_the_new_rule_without_doubling_a_tick(cron_app):
    old = deploy(cron_app, "old")
    old.fire(at(minutes=1))
    new = deploy(cron_app, "new", cron="* * * * *", overlap=True)
    for minute in (2, 3):
        old.fire(at(minutes=minute))
        new.fire()
    new.run()
    assert cron_app.ticks == ["old", "new", "new"]


def test_when_a_canary_stops_the_older_rule_returns(cron_app):
    old = deploy(cron_app, "old")
    canary = deploy(cron_app, "canary", every=3600)
    old.fire()
    assert cron_app.schedules.get("job").every == 3600
    canary.stop()
    old.fire()
    old.run(at(minutes=1))
    assert cron_app.ticks == ["old"]


def test_a_new_spread_does_not_repeat_the_tick_that_has_run(cron_app):
    old = deploy(cron_app, "old", every=3600)
    old.run(at(hours=1))
    old.stop()
    new = deploy(cron_app, "new", every=3600, spread=3600)
    assert cron_app.schedules.get("job").next_run > at(hours=2)
    new.run(at(hours=1, minutes=59, seconds=30))
    assert cron_app.ticks == ["old"]


def test_a_tick_missed_during_a_deploy_that_moves_it_still_runs(cron_app):
    deploy(cron_app, "old", cron="0 3 * * *").stop()
    cron_app.clock.move_to(at(hours=4))
    deploy(cron_app, "new", cron="30 3 * * *").run()
    assert cron_app.ticks == ["new"]


def test_a_schedule_fires_while_any_live_worker_declares_it(cron_app):
    declarer = cron_app.replica()
    declarer.app.schedule("job", declarer.work, every=60)
    declarer.fire(cron=False)
    cron_app.run(at(minutes=1))
    assert cron_app.ticks == [at(minutes=1)]
    with pytest.raises(tarry.InvalidState, match="declared in code"):
        cron_app.schedules.remove("job")
    with pytest.raises(tarry.InvalidState, match="declared in code"):
        cron_app.schedules.add("job", cron_app.work, every=5)

    declarer.stop()
    assert cron_app.run(at(minutes=2)) == []
    assert cron_app.schedules.get("job").state == "undeclared"
    assert cron_app.alerts() == []

    cron_app.clock.move_to(at(minutes=10))
    deploy(cron_app, "back").run()
    assert cron_app.ticks[1:] == ["back"]


def test_with_no_worker_alive_a_schedule_stays_due(cron_app):
    deploy(cron_app, "ran").stop()
    cron_app.clock.move_to(at(minutes=10))
    status = cron_app.schedules.get("job")
    assert (status.state, status.next_run) == ("overdue", at(minutes=1))


def test_a_schedule_gone_from_the_code_is_forgotten_after_thirty_days(cron_app):
    for name in ("kept", "removed"):
        deploy(cron_app, name, name).stop()
    cron_app.fire()
    cron_app.schedules.remove("removed")
    cron_app.fire(at(days=29))
    assert [status.name for status in cron_app.schedules.all()] == ["kept"]
    cron_app.fire(at(days=31))
    assert cron_app.schedules.all() == []


@pytest.mark.parametrize("count", [3, 300], ids=["followed", "too many to follow"])
def test_a_running_replica_picks_up_added_and_removed_schedules(cron_app, count):
    replica = cron_app.replica()
    cron_app.schedules.add("gone", cron_app.work.prepare("gone"), every=3600)
    replica.fire()
    cron_app.schedules.remove("gone")
    for number in range(count):
        cron_app.schedules.add(str(number), cron_app.work, every=3600)
    replica.fire(at(hours=1))
    assert cron_app.app.counts() == {"default": {"ready": count}}


def test_schedules_in_code_return_to_a_store_that_was_emptied(cron_app):
    replica, store = deploy(cron_app, "ran"), cron_app.app._core.store
    replica.fire()
    keys = [record.key for record in store.scan("", 100)]
    store.transact(lambda tx: tx.deletes.update(keys))
    replica.fire()
    replica.run(at(minutes=1))
    assert cron_app.ticks == ["ran"]


def test_waiting_costs_the_same_for_one_schedule_as_for_hundreds(cron_app, monkeypatch):
    for number in range(300):
        cron_app.app.schedule(str(number), cron_app.work, cron="@yearly")
    cron_app.fire()
    cron_app.fire()
    store, read = cron_app.app._core.store, []
    for method in ("read", "scan"):
        real = getattr(store, method)
        monkeypatch.setattr(
            store, method, lambda *a, real=real, **k: read.extend(r := real(*a, **k)) or r
        )
    cron_app.fire(at(minutes=5))
    assert 0 < len(read) < 5


@pytest.mark.parametrize("name", ["nope", "", "a\0b", "x" * 300, None])
def test_an_unknown_name_is_not_found(cron_app, name):
    for method in ("get", "history", "pause", "resume", "trigger", "remove"):
        with pytest.raises(tarry.ScheduleNotFound):
            getattr(cron_app.schedules, method)(name)
    assert cron_app.app._core.store.scan("", 10) == []

"""Deploys, and changes at run time, as other replicas see them."""

import pytest

import tarry
from tests.cron.conftest import at


def release(world, label, name="job", **when):
    replica = world.replica()
    replica.ticks = world.ticks
    replica.app.schedule(name, replica.work.prepare(label), **(when or {"every": 60}))
    replica.fire()
    return replica


def test_pause_resume_and_trigger_reach_a_running_replica(world):
    replica = release(world, "ran")
    world.schedules.pause("job")
    replica.run(at(minutes=3))
    assert world.ticks == []
    assert (world.schedules.get("job").state, world.schedules.get("job").next_run) == (
        "paused",
        None,
    )

    job = world.schedules.trigger("job")
    replica.run()
    assert job.status().state == "succeeded"
    assert world.schedules.get("job").last_run.triggered

    world.schedules.resume("job")
    world.schedules.resume("job")
    assert replica.run() == []
    replica.run(at(minutes=4))
    assert world.outcomes("job") == [("succeeded", 1), ("paused", 3), ("succeeded", 1)]
    assert replica.alerts() == []


def test_a_pause_outlasts_deploys_and_can_come_before_the_first_worker(world):
    world.app.schedule("job", world.work, every=60)
    assert world.schedules.get("job").state == "new"
    assert world.app._core.store.scan("", 10) == []  # looking wrote nothing
    world.schedules.pause("job")
    assert release(world, "new", every=30).run(at(minutes=5)) == []
    assert world.schedules.get("job").paused


def test_a_rolling_deploy_switches_to_the_new_rule_without_doubling_a_tick(world):
    old = release(world, "old")
    old.fire(at(minutes=1))
    new = release(world, "new", cron="* * * * *", overlap=True)
    for minute in (2, 3):
        old.fire(at(minutes=minute))
        new.fire()
    new.run()
    assert world.ticks == ["old", "new", "new"]


def test_when_a_canary_stops_the_older_rule_returns(world):
    old = release(world, "old")
    canary = release(world, "canary", every=3600)
    old.fire()
    assert world.schedules.get("job").every == 3600
    canary.stop()
    old.fire()
    old.run(at(minutes=1))
    assert world.ticks == ["old"]


def test_a_new_spread_does_not_repeat_the_tick_that_has_run(world):
    old = release(world, "old", every=3600)
    old.run(at(hours=1))
    old.stop()
    new = release(world, "new", every=3600, spread=3600)
    assert world.schedules.get("job").next_run > at(hours=2)
    new.run(at(hours=1, minutes=59, seconds=30))
    assert world.ticks == ["old"]


def test_a_tick_missed_during_a_deploy_that_moves_it_still_runs(world):
    release(world, "old", cron="0 3 * * *").stop()
    world.clock.move_to(at(hours=4))
    release(world, "new", cron="30 3 * * *").run()
    assert world.ticks == ["new"]


def test_a_schedule_fires_while_any_live_worker_declares_it(world):
    declarer = world.replica()
    declarer.app.schedule("job", declarer.work, every=60)
    declarer.fire(cron=False)
    world.run(at(minutes=1))
    assert world.ticks == [at(minutes=1)]
    with pytest.raises(tarry.InvalidState, match="declared in code"):
        world.schedules.remove("job")
    with pytest.raises(tarry.InvalidState, match="declared in code"):
        world.schedules.add("job", world.work, every=5)

    declarer.stop()
    assert world.run(at(minutes=2)) == []
    assert world.schedules.get("job").state == "undeclared"
    assert world.alerts() == []

    world.clock.move_to(at(minutes=10))
    release(world, "back").run()
    assert world.ticks[1:] == ["back"]


def test_with_no_worker_alive_a_schedule_stays_due(world):
    release(world, "ran").stop()
    world.clock.move_to(at(minutes=10))
    status = world.schedules.get("job")
    assert (status.state, status.next_run) == ("overdue", at(minutes=1))


def test_a_schedule_gone_from_the_code_is_forgotten_after_thirty_days(world):
    for name in ("kept", "removed"):
        release(world, name, name).stop()
    world.fire()
    world.schedules.remove("removed")
    world.fire(at(days=29))
    assert [status.name for status in world.schedules.all()] == ["kept"]
    world.fire(at(days=31))
    assert world.schedules.all() == []


@pytest.mark.parametrize("count", [3, 300], ids=["followed", "too many to follow"])
def test_a_running_replica_picks_up_added_and_removed_schedules(world, count):
    replica = world.replica()
    world.schedules.add("gone", world.work.prepare("gone"), every=3600)
    replica.fire()
    world.schedules.remove("gone")
    for number in range(count):
        world.schedules.add(str(number), world.work, every=3600)
    replica.fire(at(hours=1))
    assert world.app.counts() == {"default": {"ready": count}}


def test_schedules_in_code_return_to_a_store_that_was_emptied(world):
    replica, store = release(world, "ran"), world.app._core.store
    replica.fire()
    keys = [record.key for record in store.scan("", 100)]
    store.transact(lambda tx: tx.deletes.update(keys))
    replica.fire()
    replica.run(at(minutes=1))
    assert world.ticks == ["ran"]


def test_waiting_costs_the_same_for_one_schedule_as_for_hundreds(world, monkeypatch):
    for number in range(300):
        world.app.schedule(str(number), world.work, cron="@yearly")
    world.fire()
    world.fire()
    store, read = world.app._core.store, []
    for method in ("read", "scan"):
        real = getattr(store, method)
        monkeypatch.setattr(
            store, method, lambda *a, real=real, **k: read.extend(r := real(*a, **k)) or r
        )
    world.fire(at(minutes=5))
    assert 0 < len(read) < 5


@pytest.mark.parametrize("name", ["nope", "", "a\0b", "x" * 300, None])
def test_an_unknown_name_is_not_found(world, name):
    for method in ("get", "history", "pause", "resume", "trigger", "remove"):
        with pytest.raises(tarry.ScheduleNotFound):
            getattr(world.schedules, method)(name)
    assert world.app._core.store.scan("", 10) == []

"""Undos, replays, a step's own attempts, and deploys."""

from dataclasses import dataclass
from datetime import date

import pytest

import tarry
from tarry._jobs.api.steps import run_log
from tarry._jobs.state.repair import Repairer
from tarry.testing import drain, inline
from tests.support.waiting import until
from tests.workflows.support import last_error, timeline

pytestmark = pytest.mark.logic


@dataclass
class Charge:
    name: str
    day: date = date(2027, 1, 1)


class Declined(Exception):
    def __init__(self, code, *, final):
        super().__init__(f"code {code}")


class Shop:
    """An order of three steps with undos. `broken` names what fails."""

    def __init__(self, task):
        self.log, self.keys, self.broken = [], [], set()

        def do(name: str) -> Charge:
            self.keys.append((name, tarry.current().idempotency_key))
            assert name not in self.broken
            self.log.append(name)
            return Charge(name)

        @task
        def undo(charge: Charge) -> None:
            if f"slow {charge.name}" in self.broken:
                tarry.current().receive("go")
            assert f"-{charge.name}" not in self.broken
            self.log.append(f"-{charge.name}")

        @task
        def order() -> None:
            run = tarry.current()
            run.step("first", do, "first")
            for name in "abc":
                run.step(tarry.Step(name, undo=undo), do, name)
            if "wait" in self.broken:
                run.receive("go")

        self.undo, self.order = undo, order


@pytest.fixture
def shop(task):
    return Shop(task)


@pytest.mark.integration
def test_a_failure_undoes_last_step_first_and_a_replay_does_those_again(app, shop):
    shop.broken = {"c"}
    job = shop.order.enqueue()
    drain(app)
    assert shop.log == ["first", "a", "b", "-b", "-a"]
    steps = job.steps()
    assert [step.undo_state for step in steps] == [None, "succeeded", "succeeded", None]
    assert (steps[3].state, steps[3].error.type) == ("failed", "AssertionError")
    assert app.job(steps[1].undo_job_id).status().args == {"charge": Charge("a")}

    shop.broken, shop.log = set(), []
    job.replay()
    drain(app)
    assert (job.status().state, shop.log) == ("succeeded", ["a", "b", "c"])
    assert len({key for _, key in shop.keys}) == len(shop.keys) == 7


def test_a_process_that_knows_no_task_can_cancel_and_undo(app, shop):
    shop.broken = {"wait"}
    job = shop.order.enqueue()
    drain(app)
    operator = tarry.App("memory://")
    operator._core.opened = app._core.store
    operator.job(job.id).cancel()
    assert [status.task for status in app.jobs(state="ready")] == ["undo"]
    drain(app)
    assert shop.log[4:] == ["-c", "-b", "-a"]


def test_replay_is_refused_until_the_undos_have_ended(app, shop):
    shop.broken = {"c", "slow b"}
    job = shop.order.enqueue()
    drain(app)
    assert shop.log == ["first", "a", "b"]
    with pytest.raises(tarry.InvalidState, match="undoing its steps"):
        job.replay()
    app.job(job.steps()[2].undo_job_id).signal("go")
    drain(app)
    job.replay()
    assert timeline(job) == [("first", "succeeded")]


def test_a_failed_undo_raises_an_alert_and_the_others_still_run(app, shop):
    alerts = []
    app.on_alert(alerts.append)
    shop.broken = {"c", "-b"}
    job = shop.order.enqueue()
    with app.worker():
        alert = until(lambda: next((a for a in alerts if a.kind == "undo_failed"), None))
        until(lambda: "-a" in shop.log)
    assert f"step 'b' of job {job.id} was not undone" in alert.message
    shop.broken = set()
    app.job(alert.job_id).replay()
    with pytest.raises(tarry.InvalidState):
        job.replay()
    drain(app)
    assert shop.log == ["first", "a", "b", "-a", "-b"]


def test_a_step_whose_undo_failed_is_not_done_twice(app, shop):
    shop.broken = {"b", "-a"}
    job = shop.order.enqueue()
    drain(app)
    shop.broken = set()
    job.replay()
    drain(app)
    assert shop.log == ["first", "a", "b", "c"]
    assert [key for name, key in shop.keys if name == "b"] == [shop.keys[2][1]] * 2


@pytest.mark.integration
def test_replay_from_a_step_undoes_it_first_and_a_plain_one_starts_afresh(app, shop):
    job = shop.order.enqueue()
    drain(app)
    shop.log.clear()
    with pytest.raises(tarry.InvalidArgument, match=r"no step 'z'\. It has 'first', 'a'"):
        job.replay(from_step="z")
    job.replay(from_step="b")
    assert job.status().reason == "waiting for its later steps to be undone"
    drain(app)
    assert (job.status().state, shop.log) == ("succeeded", ["-c", "-b", "b", "c"])
    shop.log.clear()
    job.replay()
    drain(app)
    assert shop.log == ["first", "a", "b", "c"]


def test_a_cancel_during_a_replay_from_a_step_undoes_the_earlier_steps_too(app, shop):
    job = shop.order.enqueue()
    drain(app)
    job.replay(from_step="c")
    job.cancel()
    drain(app)
    assert (job.status().state, shop.log[4:]) == ("cancelled", ["-c", "-b", "-a"])


def test_a_call_is_undone_if_its_child_succeeded_before_the_parent_resumed(app, task, shop):
    @task(queue="children")
    def child(name: str) -> Charge:
        return Charge(name)

    @task
    def order() -> None:
        tarry.current().call(tarry.Step("call", undo=shop.undo), child.prepare("x"))

    app.queue("children").pause()
    job, never = order.enqueue(), order.enqueue()
    drain(app)
    never.cancel()
    app.queue("default").pause()
    app.queue("children").resume()
    drain(app)
    job.cancel()
    app.queue("default").resume()
    drain(app)
    assert shop.log == ["-x"]


def test_many_steps_between_undos_and_steps_past_the_first_thousand(app, task, shop, log):
    @task
    def long() -> None:
        run = tarry.current()
        for number in range(1100):
            undo = shop.undo if number in (1030, 1099) else None
            log.append(run.step(tarry.Step(f"s{number}", undo=undo), Charge, str(number)))
        run.receive("go")
        raise tarry.Abort

    job = long.enqueue()
    drain(app)
    job.signal("go")
    drain(app)
    assert log[:1100] == log[1100:]
    assert shop.log == ["-1099", "-1030"]


def test_the_number_of_steps_is_limited(app, task, monkeypatch):
    monkeypatch.setattr(run_log, "MAX_STEPS", 3)
    job = task(lambda: [tarry.current().step(name, int) for name in "abcd"]).enqueue()
    drain(app)
    assert "at most 3 steps" in last_error(job)


@pytest.mark.repairs
def test_unwinding_goes_on_after_its_timer_was_lost(app, shop, monkeypatch):
    shop.broken = {"wait"}
    job, store = shop.order.enqueue(), app._core.store
    drain(app)
    with monkeypatch.context() as patch:
        patch.setattr(app._engine.timers, "follow_up", lambda tx: None)
        job.cancel()
    keys = [record.key for record in store.scan("timer/", 9)]
    store.transact(lambda tx: tx.deletes.update(keys))
    assert drain(app) == []
    repairer = Repairer(app._engine)
    until(lambda: repairer.step() and app._engine.repairs)
    drain(app)
    assert shop.log[4:] == ["-c", "-b", "-a"]


def test_a_step_with_attempts_uses_none_of_the_jobs(app, task, log):
    def pay(failures: int) -> int:
        log.append(tarry.current().idempotency_key)
        if len(log) <= failures:
            raise Declined(len(log), final=False)
        return tarry.current().attempt

    step = tarry.Step("pay", attempts=3, backoff=3600)
    order = task(lambda failures: tarry.current().step(step, pay, failures), attempts=4)
    job = order.enqueue(2)
    drain(app, raise_errors=True)
    assert job.status().reason == "waiting for the next attempt of step 'pay'"
    assert job.steps()[0].error.message == "code 1"
    drain(app, retry_now=True)
    assert (job.result(0), job.status().errors, len(log), len(set(log))) == (1, [], 3, 1)

    log.clear()
    job = order.enqueue(4)
    drain(app, retry_now=True)
    assert (last_error(job), len(log), job.status().attempt) == ("Declined: code 3", 3, 1)
    job.replay()
    drain(app, retry_now=True)
    assert (job.result(0), len(log), len(set(log))) == (1, 5, 1)


def test_the_last_error_of_a_step_is_caught_again_after_a_resume(app, task, log):
    def pay() -> None:
        log.append("pay")
        raise Declined(51, final=True)

    @task
    def order() -> str:
        try:
            tarry.current().step(tarry.Step("pay", attempts=2, backoff=0), pay)
        except Declined as error:
            return f"{error}, {tarry.current().receive('other card')}"
        return "paid"

    job = order.enqueue()
    drain(app)
    job.signal("other card", "visa")
    drain(app)
    assert (job.result(0), log) == ("code 51, visa", ["pay", "pay"])


@pytest.mark.integration
def test_a_deploy_adds_removes_renames_and_reorders_steps(app, task, shop, log):
    def do(name: str) -> str:
        log.append(name)
        return name

    @task
    def order() -> list[str]:
        run = tarry.current()
        run.step(tarry.Step("removed", undo=shop.undo), Charge, "removed")
        return [run.step("pay", do, "pay"), run.step("pack", do, "pack"), run.receive("ok")]

    job, doomed = order.enqueue(), order.enqueue()
    drain(app)

    @task
    def order() -> list[str]:
        run = tarry.current()
        return [
            run.step("added", do, "added"),
            run.step("pack", do, "other arguments"),
            run.receive(tarry.Step("approval", aliases=["ok"])),
            run.step(tarry.Step("charge", aliases=["pay"]), do, "charge"),
        ]

    log.clear()
    job.signal("ok", "yes")
    doomed.cancel()
    drain(app)
    assert (job.result(0), log) == (["added", "pack", "yes", "pay"], ["added"])
    assert shop.log == ["-removed"]


@pytest.mark.parametrize(
    "changed",
    [lambda run: run.step("value", Charge, "x"), lambda run: run.sleep("value", 1)],
    ids=["type", "kind"],
)
def test_a_stored_value_that_no_longer_fits_fails_the_job_at_once(app, task, changed):
    job = task(
        lambda: [tarry.current().step("value", str), tarry.current().receive("go")]
    ).enqueue()
    drain(app)
    task(lambda: changed(tarry.current()), attempts=9)
    job.signal("go")
    drain(app, retry_now=True)
    assert (job.status().state, job.status().attempt) == ("failed", 1)
    assert "step 'value'" in last_error(job)


def test_a_cancelled_child_that_still_returns_is_undone(app, task, shop):
    @task
    def child(parent: str) -> Charge:
        app.job(parent).cancel()
        return Charge("x")

    step = tarry.Step("call", undo=shop.undo)
    task(lambda: tarry.current().call(step, child.prepare(tarry.current().id))).enqueue()
    drain(app)
    assert shop.log == ["-x"]


@pytest.mark.parametrize("ending", ["wait", "c"])
def test_the_undos_of_a_child_come_before_its_parents(app, task, shop, ending):
    @task
    def parent() -> None:
        tarry.current().step(tarry.Step("own", undo=shop.undo), Charge, "parent")
        tarry.current().call("order", shop.order.prepare())

    shop.broken = {ending}
    with inline(app):
        parent.enqueue().cancel()
        assert shop.log[-3:] == ["-b", "-a", "-parent"]


def test_only_the_step_that_enqueued_a_job_undoes_it(app, task, shop):
    child = task(lambda: Charge("x"), name="child", unique=True)

    @task
    def order(key: str | None = None) -> None:
        keyed = task(lambda: 1, name="keyed").using(key=key)
        tarry.current().call(
            tarry.Step("call", undo=shop.undo), (keyed if key else child).prepare()
        )
        raise tarry.Abort

    *_, with_key = app.enqueue_many([order.prepare(), order.prepare(), order.prepare("k")])
    drain(app)
    assert shop.log == ["-x"]
    assert "takes no key=" in last_error(with_key)

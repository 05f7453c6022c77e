"""Sleeping and signals, and what a suspension does to the rest of a job."""

import threading
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal

import pytest

import tarry
from tarry._jobs.features.workflows import signals
from tarry.testing import drain, inline
from tests.support.jobs import reaches
from tests.support.round_trips import round_trips
from tests.workflows.support import last_error, stored_keys, timeline

pytestmark = pytest.mark.logic
in_memory = pytest.mark.stores("memory")  # its clock can be moved


@dataclass
class Approval:
    day: date
    amount: Decimal


@in_memory
def test_a_sleep_uses_no_attempt_and_keeps_its_first_time(app, task, clock, log):
    @task
    def order() -> int:
        run = tarry.current()
        log.append("top")
        run.step("charge", log.append, "charge")
        run.sleep("cooling off", timedelta(days=len(log) - 1))
        return run.attempt

    job = order.enqueue()
    drain(app, retry_now=True)
    status = job.status()
    assert (status.state, status.attempt, status.errors) == ("scheduled", 0, [])
    assert status.reason == "waiting for the end of step 'cooling off'"
    assert status.run_at == job.steps()[1].until
    clock.advance(timedelta(hours=23))
    assert drain(app, retry_now=True) == []
    clock.advance(timedelta(hours=1))
    drain(app)
    assert (job.result(0), log) == (1, ["top", "charge", "top"])
    sleep = job.steps()[1]
    assert (sleep.kind, (sleep.finished_at - sleep.started_at).days) == ("sleep", 1)


@in_memory
def test_run_now_ends_one_sleep_and_a_time_in_the_past_does_not_suspend(app, task, clock):
    @task
    def nap() -> None:
        run = tarry.current()
        run.sleep("past", clock.now() - timedelta(1))
        run.sleep("long", clock.now() + timedelta(9))
        run.sleep("short", 60)

    job = nap.enqueue()
    assert len(drain(app)) == 1
    job.run_now()
    drain(app)
    assert timeline(job) == [("past", "succeeded"), ("long", "succeeded"), ("short", "waiting")]


@pytest.mark.integration
def test_signals_are_kept_in_order_and_each_is_taken_once(app, task):
    @task
    def collect() -> list[tuple[str, int]]:
        run = tarry.current()
        taken = [("a", run.receive("a", type=int)) for _ in range(2)]
        return taken + [run.receive_any({"a": int, "b": int}) for _ in range(3)]

    job = collect.using(key="k").enqueue()
    assert [job.signal(*s) for s in [("b", 1), ("a", 2), ("other", 0)]] == [True] * 3
    with app.worker():
        assert reaches(job, "waiting").reason == "waiting for the signal 'a' in step 'a#2'"
        sent = [app.job(key="k").signal("a", 3, id="hook") for _ in range(2)]
        job.signal("a", 4)
        job.signal("b", 5)
        assert job.result(60) == [("a", 2), ("a", 3), ("b", 1), ("a", 4), ("b", 5)]
    assert sent == [True, False]
    assert [step.name for step in job.steps()] == ["a", "a#2", "a|b", "a|b#2", "a|b#3"]
    assert job.signal("a", 3, id="hook") is False  # a webhook's retry is no error
    with pytest.raises(tarry.InvalidState, match="has ended"):
        job.signal("a", 6)


@in_memory
def test_a_timeout_is_stored_and_takes_no_late_signal(app, task, clock):
    @task
    def ask() -> list[str]:
        run, answers = tarry.current(), []
        for _ in range(3):
            try:
                answers.append(run.receive("answer", timeout=60))
            except tarry.SignalTimeout:
                answers.append("none")
        return answers

    job = ask.enqueue()
    drain(app)
    clock.advance(61)
    job.signal("answer", "late")
    drain(app)
    job.signal("answer", "in time")
    clock.advance(3600)  # the worker is late, and the signal was not
    drain(app)
    assert job.result(0) == ["none", "late", "in time"]
    assert not [key for key in stored_keys(app) if key.startswith(("timer/", "signal/"))]


@in_memory
def test_an_uncaught_timeout_fails_at_once_and_a_replay_waits_again(app, task, clock):
    ask = task(lambda: tarry.current().receive("answer", timeout=5), attempts=9)
    job = ask.enqueue()
    drain(app)
    clock.advance(5)
    drain(app)
    assert (job.status().state, job.status().attempt) == ("failed", 1)
    assert last_error(job) == "SignalTimeout: step 'answer': no signal 'answer' came in time"
    job.replay()
    drain(app)
    job.signal("answer", 7)
    drain(app)
    assert job.result(0) == 7


@pytest.mark.parametrize(
    ("annotation", "sent", "received"),
    [
        (Approval, Approval(date(2027, 1, 2), Decimal("1.10")), None),
        (Approval, {"day": "2027-01-02", "amount": "1"}, Approval(date(2027, 1, 2), Decimal(1))),
        (date, date(2027, 1, 2), None),
        (tuple[int, bytes], (1, b"x"), None),
        (int | None, None, None),
        (object, {1: {date(2027, 1, 2)}}, None),
    ],
)
def test_a_signal_comes_out_as_its_type(app, task, log, annotation, sent, received):
    job = task(lambda: log.append(tarry.current().receive("s", type=annotation))).enqueue()
    job.signal("s", sent)
    drain(app, raise_errors=True)
    assert log == [received or sent]


def test_a_signal_of_the_wrong_type_fails_the_job_until_its_step_is_forgotten(app, task):
    job = task(lambda: tarry.current().receive("approval", type=bool), attempts=5).enqueue()
    job.signal("approval", "secret")
    drain(app, retry_now=True)
    assert job.status().attempt == 1
    assert "step 'approval'" in last_error(job)
    assert "secret" not in str(job.status().errors)
    job.replay(from_step="approval")
    job.signal("approval", False)
    drain(app)
    assert job.result(0) is False


def test_a_full_mailbox_refuses_more(app, task, monkeypatch):
    monkeypatch.setattr(signals, "MAX_PENDING", 2)
    job = task(lambda: [tarry.current().receive("s") for _ in range(3)]).enqueue()
    job.signal("s", 1)
    job.signal("s", 2)
    with pytest.raises(tarry.TooLarge, match="signals"):
        job.signal("s", 0)
    drain(app)
    job.signal("s", 3)
    drain(app)
    assert job.result(0) == [1, 2, 3]


def test_inline_runs_a_job_when_it_is_signalled(app, task):
    with inline(app, raise_errors=True):
        job = task(lambda: tarry.current().receive("go")).enqueue()
        job.signal("go", 1)
        assert job.result(0) == 1


def test_a_suspension_unwinds_everything_and_is_no_failure(app, task, log):
    breaker = app.breaker("partner", failures=1)

    def timing(run):
        try:
            yield
            log.append("succeeded")
        except Exception:
            log.append("failed")
            raise
        finally:
            log.append("middleware")

    def session():
        try:
            yield
            log.append("commit")
        except BaseException:
            log.append("rollback")
            raise

    @task(middleware=[timing], breaker=breaker, concurrency=1)
    def order(db: None = tarry.Depends(session)) -> None:
        run = tarry.current()
        try:
            with app.lock("order"), breaker:
                tarry.retrying(on=Exception, attempts=3, backoff=0)(run.receive)("go")
        except Exception:
            log.append("swallowed")
        finally:
            run.step("tidy", log.append, "tidy")

    first, second = order.enqueue(), order.enqueue()
    drain(app)
    assert log == ["commit", "middleware"] * 2  # neither the limit nor the lock held the second up
    assert (first.status().state, second.status().state) == ("waiting", "waiting")
    log.clear()
    first.signal("go")
    drain(app, raise_errors=True)
    assert log == ["tidy", "commit", "succeeded", "middleware"]


def test_a_bare_except_cannot_end_a_suspended_job(app, task):
    @task
    def careless() -> str:
        try:
            return tarry.current().receive("go")
        except BaseException:
            return "swallowed"

    job = careless.enqueue()
    drain(app)
    assert job.status().state == "waiting"


@in_memory
@pytest.mark.parametrize("wait", ["sleep", "receive"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_suspended_job_expires_and_is_undone(app, task, clock, log, wait, by_name):
    refund = task(lambda charge: log.append(charge), name="refund")

    @task(expires=60)
    def order() -> None:
        run = tarry.current()
        run.step(tarry.Step("charge", undo=refund), int, 7)
        run.sleep("nap", 3600) if wait == "sleep" else run.receive("go")

    producer = tarry.App("memory://")
    producer._core.opened = app._core.store
    job = app.job(producer.send("order").id) if by_name else order.enqueue()
    drain(app)
    clock.advance(61)
    drain(app)
    assert (job.status().reason, log) == ("it expired", [7])
    assert job.steps()[1].state == "cancelled"


def test_a_suspended_job_keeps_its_unique_key_and_its_carried_values(app, task):
    tenant = ContextVar("tenant", default="none")
    app.carry(tenant, str)
    order = task(lambda: [tarry.current().receive("go"), tenant.get()], unique=True)

    def as_tenant():
        tenant.set("north")
        job = order.enqueue()
        drain(app)
        assert order.enqueue().duplicate
        return job

    job = copy_context().run(as_tenant)
    job.signal("go", 1)
    drain(app)
    assert job.result(0) == [1, "north"]


def test_restart_forgets_the_steps_and_keeps_the_signals(app, task, log):
    @task(attempts=2, backoff=0)
    def pages(cursor: int = 0) -> int:
        run = tarry.current()
        run.step("fetch", lambda: log.append((cursor, run.idempotency_key)))
        if run.attempt == 1:
            raise OSError("each round has its own attempts")
        if run.receive("more"):
            run.restart(cursor=cursor + 1)
        return cursor

    job = pages.enqueue()
    for more in (True, True, False):
        job.signal("more", more)
    drain(app)
    assert (job.result(0), job.status().args) == (2, {"cursor": 2})
    assert [cursor for cursor, _ in log] == [0, 1, 2]
    assert len({key for _, key in log}) == 3
    assert len(job.steps()) == len(stored_keys(app)) == 2


@contextmanager
def _on_a_thread(function):
    errors = []

    def call():
        try:
            function()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    yield errors[0]


def _from_a_thread(run):
    with _on_a_thread(lambda: run.sleep("nap", 5)) as error:
        raise error


MISUSES = {
    "'inner' is inside step 'outer'": lambda run: run.step("outer", run.step, "inner", int),
    "'nap' is inside step 'outer'": lambda run: run.step("outer", run.sleep, "nap", 1),
    "restart() is inside step": lambda run: run.step("outer", run.restart),
    "'a' ran twice": lambda run: [run.step("a", int), run.sleep("a", 0)],
    "'old' ran twice": lambda run: [
        run.step("old", int),
        run.step(tarry.Step("b", aliases="old"), int),
    ],
    "on another thread": _from_a_thread,
    "only inside the function that a step calls": lambda run: run.idempotency_key,
    "a time zone": lambda run: run.sleep("nap", datetime(2027, 1, 1)),
    "takes no undo and no attempts": lambda run: run.sleep(tarry.Step("nap", attempts=2), 1),
    "not the result of a call": lambda run: run.step("a", 7),
    "takes a list of calls": lambda run: run.gather("a", 7),
    "give it name=": lambda run: run.receive_any({"a" * 200: int, "b" * 200: int}),
    "expected a call": lambda run: run.call("child", print),
    "a dict of names and types": lambda run: run.receive_any(["a"]),
    "must be a task": lambda run: tarry.Step("a", undo=print),
    "needs attempts too": lambda run: tarry.Step("a", backoff=1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(app, task, message):
    job = task(lambda: MISUSES[message](tarry.current())).enqueue()
    drain(app)
    assert message in last_error(job)


def test_a_run_that_has_ended_cannot_wait(app, task, log):
    task(lambda: log.append(tarry.current())).enqueue()
    drain(app)
    with pytest.raises(tarry.LeaseLost):
        log[0].sleep("nap", 1)
    with pytest.raises(tarry.InvalidState, match="outside a job"):
        task(lambda: tarry.current().sleep("nap", 1))()


@pytest.mark.integration
@pytest.mark.stores("shared")
def test_resuming_takes_one_read_however_many_steps_have_finished(app, task, log):
    child = task(lambda: 1, name="child")

    @task
    def long() -> None:
        run = tarry.current()
        with round_trips() as trips:
            for number in range(40):
                run.step(f"step {number}", int)
            run.sleep("nap", 0)
            run.call("child", child.prepare())
        log.append(trips.count)
        run.receive("go")

    job = long.enqueue()
    drain(app)
    job.signal("go")
    drain(app, raise_errors=True)
    assert log[-1] == 1


@in_memory
def test_pruning_a_workflow_leaves_nothing(app, task, clock):
    child = task(lambda n=0: n, name="child", keep=0)

    @task
    def order() -> None:
        run = tarry.current()
        run.step("first", int)
        run.receive("go", timeout=5)
        run.step(tarry.Step("charge", undo=child), int)
        run.gather("ship", [child.prepare()] * 2)

    job = order.enqueue()
    for number in range(3):
        job.signal("go", id=str(number))
    drain(app)
    clock.advance(3600)
    drain(app)
    assert app.counts()["default"] == {"succeeded": 3}  # the children are kept for their parent
    for _ in range(2):
        clock.advance(timedelta(days=2))
        drain(app)
    assert (app.counts(), stored_keys(app)) == ({}, [])


@in_memory
def test_run_now_does_not_end_the_same_sleep_after_a_restart(app, task, clock, log):
    midnight = clock.now() + timedelta(hours=5)

    @task
    def bill() -> None:
        run = tarry.current()
        run.sleep("until midnight", midnight)
        run.step("bill", log.append, "bill")
        run.restart()

    job = bill.enqueue()
    drain(app)
    job.run_now()
    drain(app, limit=9)
    assert log == ["bill"]


@in_memory
def test_a_computed_duration_may_be_negative_at_the_resume(app, task, clock):
    due = clock.now() + timedelta(hours=1)
    job = task(lambda: tarry.current().sleep("until due", due - clock.now())).enqueue()
    drain(app)
    clock.advance(7200)
    drain(app, raise_errors=True)
    assert job.status().state == "succeeded"


@in_memory
def test_a_schedule_does_not_replace_a_suspended_run_that_once_failed(app, clock):
    @app.cron("0 * * * *", name="hourly", backoff=0)
    def hourly() -> None:
        assert tarry.current().attempt > 1
        tarry.current().receive("go")

    for _ in range(3):
        clock.advance(3600)
        drain(app, cron=True)
    assert app.counts() == {"default": {"waiting": 1}}

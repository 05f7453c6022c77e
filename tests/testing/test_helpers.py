import asyncio
import functools
import subprocess
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

import pytest

import tarry
from tarry import testing

pytestmark = pytest.mark.logic


@pytest.fixture
def clinic():
    with testing.isolated(tarry.App("postgresql://unreachable.invalid/db")) as app:
        yield app


def test_inline_jobs_run_at_enqueue_through_the_codec_and_without_the_callers_context(clinic):
    request = ContextVar("request", default="absent")
    request.set("present")

    @clinic.task
    def outer(rows: list[int]) -> str:
        rows.clear()
        assert tarry.current().attempt == 2  # a retry comes at once
        return request.get() + inner.enqueue().result(0)

    @clinic.task
    async def inner() -> str:
        return request.get()

    rows = [1]
    with testing.inline(clinic):
        assert outer.enqueue(rows).result(0) == "absentabsent"
        assert asyncio.run(inner.aenqueue()).result(0) == "absent"
        assert inner.using(delay=60).enqueue().status().state == "scheduled"
        with pytest.raises(tarry.InvalidArgument):
            outer.enqueue(["1"])
    assert rows == [1]
    assert inner.enqueue().status().state == "ready"


def test_drain_stops_jobs_that_breed_for_ever(clinic):
    @clinic.task
    def again() -> None:
        again.enqueue()

    again.enqueue()
    with pytest.raises(tarry.InvalidState, match="more keep coming"):
        testing.drain(clinic, limit=20)


def test_assertions_match_arguments_however_they_were_passed(clinic):
    @clinic.task
    def mail(to: str, copies: int = 1) -> None: ...

    testing.assert_not_enqueued(mail)
    mail.enqueue("a@example.com")

    assert testing.enqueued(mail) == [{"to": "a@example.com", "copies": 1}]
    testing.assert_enqueued(mail, to="a@example.com", copies=1)
    testing.assert_not_enqueued(mail, "b@example.com")
    with pytest.raises(AssertionError, match=r"a@example\.com"):
        testing.assert_enqueued(mail, copies=2)
    with pytest.raises(AssertionError):
        testing.assert_not_enqueued(mail, copies=1)


def test_the_clock_moves_to_any_time_but_never_back_over_jobs(clinic):
    clock = testing.Clock(clinic)
    clock.move_to(datetime(2020, 2, 28, 12, tzinfo=UTC))
    clock.advance(86400)
    assert clinic.send("task").status().enqueued_at.date().isoformat() == "2020-02-29"
    with pytest.raises(tarry.InvalidArgument, match="cannot go back"):
        clock.move_to(datetime(2019, 1, 1, tzinfo=UTC))


@pytest.mark.slow
def test_the_plugin_gives_each_test_an_empty_store(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ntarry_app = clinic:app\n")
    (tmp_path / "clinic.py").write_text(
        "import tarry\napp = tarry.App()\n@app.task\ndef one() -> int: return 1\n"
    )
    (tmp_path / "test_clinic.py").write_text(
        """
from clinic import one
from tarry.testing import drain

def test_inline(tarry_inline):
    assert one.enqueue().result(0) == 1

def test_clock(tarry_app, tarry_clock):
    assert tarry_app.counts() == {}
    one.using(delay=3600).enqueue()
    assert drain(tarry_app) == []
    tarry_clock.advance(3600)
    assert len(drain(tarry_app)) == 1
"""
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert not (tmp_path / "tarry.db").exists()


def test_retry_now_also_runs_the_retries_that_an_earlier_drain_left():
    app, errors = tarry.App("memory://"), [OSError("down")]

    @app.task
    def send() -> None:
        if errors:
            raise errors.pop()

    retried, delayed = send.enqueue(), send.using(delay=60).enqueue()
    testing.drain(app)
    testing.drain(app, retry_now=True)

    assert [job.status().state for job in (retried, delayed)] == ["succeeded", "scheduled"]


@pytest.mark.parametrize("is_async", [False, True])
def test_drain_can_raise_the_tasks_own_exception_after_the_other_jobs(clinic, is_async):
    error = OSError("down")

    def send():
        raise error

    async def asend():
        raise error

    broken = clinic.task(asend if is_async else send).enqueue()
    other = clinic.task(lambda: 1, name="other").enqueue()
    with pytest.raises(OSError, match="down") as raised:
        testing.drain(clinic, raise_errors=True)

    assert raised.value is error
    assert (broken.status().state, other.result(0)) == ("scheduled", 1)


def test_a_snooze_a_retry_and_an_error_that_a_retry_cures_are_not_raised(clinic):
    @clinic.task
    def act(how: str) -> None:
        if tarry.current().attempt == 1:
            raise {"snooze": tarry.Snooze(9), "retry": tarry.Retry(), "flaky": OSError()}[how]

    clinic.enqueue_many([act.prepare("snooze"), act.prepare("retry")])
    assert len(testing.drain(clinic, raise_errors=True)) == 2
    with testing.inline(clinic, raise_errors=True):
        assert act.enqueue("flaky").status().state == "succeeded"


def test_inline_raises_in_the_test_and_never_in_the_job_that_enqueued(clinic):
    @clinic.task
    def inner() -> None:
        raise KeyError("ward")

    @clinic.task
    def outer() -> None:
        inner.enqueue()

    with testing.inline(clinic, raise_errors=True):
        with pytest.raises(KeyError):
            outer.enqueue()
        with pytest.raises(KeyError):
            asyncio.run(inner.aenqueue())

    assert [(job.state, job.attempt) for job in clinic.jobs(task=outer.name)] == [("succeeded", 1)]


def test_assertions_work_for_a_task_with_a_dependency_or_a_partial(clinic):
    def mail(sender, to, copies=1, server=tarry.Depends(lambda: "smtp")): ...

    task = clinic.task(functools.partial(mail, "desk"), name="mail")
    task.enqueue("ann")

    assert testing.enqueued(task) == [{"to": "ann", "copies": 1}]
    testing.assert_enqueued(task, "ann")

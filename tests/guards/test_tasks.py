"""`breaker=` on tasks."""

import asyncio

import pytest

import tarry
from tarry._core.paging import records
from tarry.testing import Clock, drain
from tests.guards.calls import fail
from tests.support.jobs import totals

pytestmark = [pytest.mark.logic, pytest.mark.stores("memory")]


@pytest.fixture
def breaker(app):
    return app.breaker("central", failures=2, reset=100, on=OSError)


def test_jobs_wait_in_order_while_one_at_a_time_probes(app, breaker):
    calls, down = [], True

    @app.task(breaker=breaker, backoff=1000)
    def push(n: int) -> None:
        calls.append(n)
        if down:
            raise OSError

    jobs = [push.enqueue(n) for n in range(8)]
    drain(app)
    assert calls == [0, 1]
    for status in (job.status() for job in jobs[2:]):
        assert (status.state, status.attempt, status.errors) == ("waiting", 0, [])
        assert status.reason == "waiting for its breaker to close"
    assert drain(app) == []

    Clock(app).advance(100)
    assert len(drain(app)) == 1
    assert calls == [0, 1, 2]

    down = False
    Clock(app).advance(100)
    drain(app)
    assert calls == list(range(8))
    assert {(job.status().state, job.status().attempt) for job in jobs[3:]} == {("succeeded", 1)}
    assert list(records(app._core.store, "refused/")) == []


def test_several_probes_close_it_though_the_client_has_the_same_breaker(app):
    breaker = app.breaker("central", failures=1, reset=100, successes=3)
    states = []

    @breaker
    async def client():
        states.append(await breaker.astate())

    @app.task(breaker=breaker, attempts=1)
    async def push() -> None:
        await client()

    fail(breaker)
    app.enqueue_many([push.prepare() for _ in range(5)])
    drain(app)
    Clock(app).advance(100)
    drain(app)
    assert states == ["half_open"] * 3 + ["closed"] * 2
    assert totals(app) == {"succeeded": 5}


def test_a_refusal_inside_a_task_group_uses_no_attempt(app, breaker):
    @app.task(breaker=breaker, attempts=1)
    async def push() -> None:
        fail(breaker, 2)
        async with asyncio.TaskGroup() as group:
            group.create_task(breaker(asyncio.sleep)(0))

    job = push.enqueue()
    drain(app)
    assert (job.status().state, job.status().attempt) == ("waiting", 0)


def test_a_refusal_by_another_breaker_is_an_ordinary_error(app, breaker):
    @app.task(breaker=app.breaker("own"), attempts=1)
    @breaker
    def push() -> None: ...

    fail(breaker, 2)
    job = push.enqueue()
    drain(app)
    assert [error.type for error in job.status().errors] == ["CircuitOpen"]


def test_the_timeout_of_an_async_task_counts_once(app, breaker):
    @app.task(breaker=breaker, timeout=0.01, attempts=1)
    async def push() -> None:
        await asyncio.sleep(100)

    app.enqueue_many([push.prepare() for _ in range(3)])
    drain(app)
    assert totals(app) == {"failed": 2, "waiting": 1}


def test_waiting_jobs_can_be_cancelled_or_expire_and_hold_no_limit(app, breaker):
    @app.task(breaker=breaker, concurrency=1)
    def push() -> None: ...

    fail(breaker, 2)
    jobs = [push.enqueue(), push.using(expires=50).enqueue(), push.enqueue(), push.enqueue()]
    drain(app)
    assert {job.status().reason for job in jobs} == {"waiting for its breaker to close"}
    jobs[0].cancel()
    Clock(app).advance(100)
    drain(app)
    assert [job.status().state for job in jobs] == ["cancelled"] * 2 + ["succeeded"] * 2
    assert list(records(app._core.store, "refused/")) == []


@pytest.mark.stores("sqlite")
def test_a_deploy_that_drops_the_breaker_frees_its_jobs(app, breaker, url, namespace):
    def push() -> None: ...

    fail(breaker, 2)
    job = app.task(breaker=breaker)(push).enqueue()
    drain(app)
    assert job.status().state == "waiting"

    newer = tarry.App(url, namespace=namespace)
    newer.task(push)
    drain(newer)
    newer.close()
    assert job.status().state == "succeeded"


def test_a_job_that_only_its_own_process_refuses_comes_back(app, breaker):
    @app.task(breaker=breaker, attempts=1)
    def push() -> None:
        raise tarry.CircuitOpen("central", 30)

    job = push.enqueue()
    drain(app, limit=100)
    assert job.status().state in ("scheduled", "ready")
    assert job.status().attempt == 0


def test_the_name_of_a_breaker_is_not_a_breaker(app):
    with pytest.raises(tarry.InvalidArgument, match=r"app\.breaker"):
        app.task(breaker="central")(lambda: None)

import asyncio
import os
from contextvars import Context, ContextVar

import pytest

import tarry
from tarry.testing import drain
from tests.support.cluster import note

pytestmark = pytest.mark.logic

user = ContextVar("user")


def task_of(app, is_async, body, **options):
    async def abody():
        return body()

    return app.task(abody if is_async else body, **options)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_apps_middleware_wraps_the_tasks_and_both_see_carried_values(local, is_async):
    local.carry(user, int)
    log = []

    def layer(name):
        def middleware(run):
            log.append((name, run.id, user.get()))
            yield
            log.append(f"/{name}")

        return middleware

    task = task_of(local, is_async, lambda: log.append("job"), middleware=[layer("own")])
    local.middleware(layer("first"))
    local.middleware(layer("second"))
    context = Context()
    context.run(user.set, 7)
    job = context.run(task.enqueue)
    drain(local)
    entered = [(name, job.id, 7) for name in ("first", "second", "own")]
    assert log == [*entered, "job", "/own", "/second", "/first"]


@pytest.mark.parametrize("is_async", [False, True])
def test_middleware_can_turn_an_error_into_another_ending(local, is_async):
    @local.middleware
    def give_up(run):
        try:
            yield
        except ZeroDivisionError as error:
            raise tarry.Abort("hopeless") from error

    task_of(local, is_async, lambda: 1 / 0).enqueue()
    [status] = drain(local, retry_now=True)
    assert (status.state, status.errors[0].message) == ("failed", "hopeless")


def test_middleware_can_put_a_job_off_before_it_starts(local):
    @local.middleware
    def closed(run):
        raise tarry.Snooze(60)
        yield

    local.task(lambda: 1 / 0).enqueue()
    [status] = drain(local)
    assert (status.state, status.attempt, status.errors) == ("scheduled", 0, [])


def test_middleware_sees_timeouts_and_arguments_that_do_not_fit(local):
    seen = []

    @local.middleware
    def watch(run):
        try:
            yield
        except Exception as error:
            seen.append(type(error))
            raise

    local.send("count", {"up_to": "many"})

    @local.task(name="count")
    def count(up_to: int) -> None: ...

    @local.task(timeout=0.01, attempts=1)
    async def hang() -> None:
        await asyncio.Event().wait()

    hang.enqueue()
    assert [status.state for status in drain(local)] == ["failed", "failed"]
    assert seen == [tarry.InvalidArgument, TimeoutError]


def test_middleware_that_does_not_yield_fails_the_job_by_name(local):
    @local.middleware
    def only_tuesdays(run):
        if False:
            yield

    local.task(lambda: None).enqueue()
    [status] = drain(local)
    assert status.state == "failed"
    assert "only_tuesdays did not yield" in status.errors[0].message


def test_only_plain_generators_are_middleware(local):
    async def awaiting(run):
        yield

    for wrong in (awaiting, lambda run: None):
        with pytest.raises(tarry.ConfigError, match="plain generator"):
            local.middleware(wrong)
        with pytest.raises(tarry.ConfigError, match="plain generator"):
            local.task(lambda: None, middleware=[wrong])
    with pytest.raises(tarry.ConfigError, match="takes a list"):
        local.task(lambda: None, middleware=awaiting)


served = tarry.App()  # what the worker below loads
served.on_start(lambda: note("sync hook"))


@served.on_start
async def connect():
    note("async hook", loop=id(asyncio.get_running_loop()))


@served.task(name="look")
async def look() -> list[int]:
    note("job")
    return [os.getpid(), id(asyncio.get_running_loop())]


@pytest.mark.slow
@pytest.mark.stores("sqlite")
def test_start_hooks_run_once_in_each_child_and_on_the_loop_of_its_jobs(cluster):
    jobs = [cluster.app.send("look") for _ in range(6)]
    worker = cluster.worker(f"{__name__}:served", processes=2)
    results = {tuple(job.result(60)) for job in jobs}
    loops = {(entry["pid"], entry["loop"]) for entry in cluster.sees("async hook", 2)}
    assert results <= loops
    assert worker.pid not in dict(loops)
    for pid, _ in loops:
        events = [entry["event"] for entry in cluster.journal(pid=pid)]
        assert events == ["sync hook", "async hook"] + ["job"] * (len(events) - 2)

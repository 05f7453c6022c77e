"""Async workflows, whose steps may run side by side."""

import asyncio
import threading

import pytest

import tarry
from tarry.testing import drain
from tests.support.jobs import reaches
from tests.support.waiting import until
from tests.workflows.support import last_error, timeline

pytestmark = pytest.mark.logic


async def _gather(*branches):
    return await asyncio.gather(*branches)


async def _gather_all(*branches):
    return await asyncio.gather(*branches, return_exceptions=True)


async def _task_group(*branches):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(branch) for branch in branches]
    return [task.result() for task in tasks]


async def _loose_tasks(*branches):
    tasks = [asyncio.ensure_future(branch) for branch in branches[1:]]
    return [await branches[0], *[await task for task in tasks]]


@pytest.mark.parametrize("together", [_gather, _gather_all, _task_group, _loose_tasks])
def test_the_job_suspends_when_no_step_runs_and_resumes_for_any_wait(app, task, log, together):
    child = task(lambda: "child", name="child", queue="children")

    async def slow(name: str) -> str:
        await asyncio.sleep(0.02)
        log.append(name)
        return name

    async def session():
        yield
        log.append("commit")

    @task(timeout=60)
    async def order(db: None = tarry.Depends(session)) -> list[str]:
        run = tarry.current()

        async def branch(name):
            await run.astep(f"{name} 1", slow, f"{name} 1")
            value = await run.areceive(name)
            return await run.astep(f"{name} 2", slow, value)

        return await together(branch("a"), branch("b"), run.acall("c", child.prepare()))

    app.queue("children").pause()
    job = order.enqueue()
    assert len(drain(app, raise_errors=True)) == 1
    assert (job.status().state, sorted(log)) == ("waiting", ["a 1", "b 1", "commit"])
    job.signal("b", "B")
    drain(app, raise_errors=True)
    assert (job.status().state, log[3:]) == ("waiting", ["B", "commit"])
    job.signal("a", "A")
    app.queue("children").resume()
    drain(app, raise_errors=True)
    assert job.result(0) == ["A", "B", "child"]
    assert log.count("A") == log.count("B") == 1


def test_a_wait_ends_while_another_step_keeps_the_job_running(app, task):
    @task
    async def order() -> str:
        run, approved = tarry.current(), asyncio.Event()

        async def listen():
            value = await run.areceive("go")
            approved.set()
            return value

        return (await asyncio.gather(listen(), run.astep("hold", approved.wait)))[0]

    job = order.enqueue()
    with app.worker():
        until(lambda: sorted(timeline(job)) == [("go", "waiting"), ("hold", "running")])
        job.signal("go", "yes")
        assert job.result(60) == "yes"


def test_a_race_between_a_signal_and_a_sleep(app, task):
    @task
    async def order() -> str:
        run = tarry.current()
        waits = [asyncio.ensure_future(w) for w in (run.areceive("go"), run.asleep("nap", 3600))]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        waits[1].cancel()
        await run.areceive("more")
        return waits[0].result()

    job = order.enqueue()
    drain(app)
    job.signal("go", "first")
    drain(app)
    assert timeline(job) == [("go", "succeeded"), ("nap", "cancelled"), ("more", "waiting")]
    job.signal("more")
    drain(app, raise_errors=True)
    assert job.result(0) == "first"


@pytest.mark.parametrize("together", [_gather, _task_group])
def test_a_stored_error_in_one_branch_fails_the_job_at_once(app, task, together):
    @task(attempts=5)
    async def order() -> None:
        run = tarry.current()
        await together(run.areceive("never", timeout=0), run.areceive("other"))

    job = order.enqueue()
    drain(app, retry_now=True)
    assert (job.status().state, job.status().attempt) == ("failed", 1)


@pytest.mark.parametrize("together", [_gather, _task_group])
def test_a_step_that_outlives_a_failed_sibling_gets_its_undo(app, task, log, together):
    undo = task(lambda value: log.append(value), name="undo")

    @task
    async def order() -> None:
        run, began = tarry.current(), asyncio.Event()

        async def charge():
            began.set()
            return await asyncio.sleep(0.05, 7)

        async def fail():
            await began.wait()
            raise OSError

        await together(run.astep(tarry.Step("a", undo=undo), charge), run.astep("b", fail))

    order.enqueue()
    drain(app)
    assert log == [7]


@pytest.mark.integration
@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_runs_at_a_cancel_gets_its_undo_and_the_next_never_starts(
    app, task, log, is_async
):
    undo = task(lambda value: log.append(f"undo {value}"), name="undo")
    first, second = tarry.Step("first", undo=undo), tarry.Step("second", undo=undo)
    began = threading.Event()

    def charge() -> int:
        began.set()
        until(lambda: tarry.current().cancelled)
        return 1

    def order() -> None:
        tarry.current().step(first, charge)
        tarry.current().step(second, log.append, "second")

    async def aorder() -> None:
        await tarry.current().astep(first, asyncio.to_thread, charge)
        await tarry.current().astep(second, log.append, "second")

    job = task(aorder if is_async else order).enqueue()
    with app.worker():
        assert began.wait(60)
        job.cancel()
        reaches(job, "cancelled")
        until(lambda: log)
    assert log == ["undo 1"]


def test_async_steps_retry_and_restart(app, task, log):
    async def flaky() -> None:
        log.append("try")
        if len(log) % 2:
            raise OSError

    @task
    async def loop(n: int = 0) -> int:
        run = tarry.current()
        await run.astep(tarry.Step("flaky", attempts=2, backoff=60), flaky)
        assert await run.agather("none", []) == []
        return n if n == 2 else run.restart(n + 1)

    job = loop.enqueue()
    drain(app, retry_now=True, raise_errors=True)
    assert (job.result(0), len(log)) == (2, 6)


def test_a_sync_job_may_wait_inside_its_own_event_loop(app, task):
    job = task(lambda: asyncio.run(_gather(*map(tarry.current().areceive, "ab")))).enqueue()
    job.signal("a", 1)
    drain(app, raise_errors=True)
    job.signal("b", 2)
    drain(app, raise_errors=True)
    assert job.result(0) == [1, 2]


MISUSES = {
    "use its async form": lambda run: asyncio.sleep(0, run.sleep("nap", 1)),
    "on another thread": lambda run: asyncio.to_thread(run.sleep, "nap", 1),
    "'a' ran twice": lambda run: _task_group(run.astep("a", asyncio.sleep, 0), run.astep("a", int)),
    "inside step 'outer'": lambda run: run.astep("outer", run.astep, "inner", int),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_fails_the_job_at_once(app, task, message):
    @task(attempts=3)
    async def wrong() -> None:
        await MISUSES[message](tarry.current())

    job = wrong.enqueue()
    drain(app, retry_now=True)
    assert job.status().attempt == 1
    assert message in last_error(job) + job.status().errors[-1].traceback


@pytest.mark.stores("memory")
def test_the_loser_of_a_race_never_ends_later(app, task, clock, log):
    @task
    async def order() -> None:
        run = tarry.current()
        waits = [asyncio.ensure_future(w) for w in (run.asleep("nap", 60), run.areceive("go"))]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        waits[0].cancel()
        log.append(waits[0] in done)
        for _ in range(2):
            await run.areceive("more")

    job = order.enqueue()
    for name in ("go", "more", "more"):
        drain(app)
        job.signal(name, 1)
        drain(app, raise_errors=True)
        clock.advance(3600)
    assert (job.status().state, log) == ("succeeded", [False] * 3)


@pytest.mark.stores("memory")
def test_a_task_that_was_just_created_reaches_its_wait(app, task, clock, log):
    child = task(lambda: tarry.current().receive("never"), name="child")

    @task
    async def order() -> None:
        run = tarry.current()

        async def watch():
            await run.asleep("patience", 60)
            await run.astep("escalate", log.append, "escalated")

        await run.astep("first", int)
        async with asyncio.TaskGroup() as group:
            group.create_task(watch())
            await run.acall("child", child.prepare())

    order.enqueue()
    drain(app)
    clock.advance(60)
    drain(app, raise_errors=True)
    assert log == ["escalated"]


def test_a_timeout_does_cut_off_a_step_with_an_undo(app, task):
    step = tarry.Step("slow", undo=task(lambda value: None, name="undo"))

    @task(timeout=0.05)
    async def order() -> None:
        await tarry.current().astep(step, asyncio.Event().wait)

    job = order.enqueue()
    drain(app)
    assert "stopped after" in last_error(job)


def test_retry_now_skips_a_backoff_beside_another_wait(app, task, log):
    def flaky():
        log.append("try")
        assert len(log) == 2

    @task
    async def order() -> None:
        run, step = tarry.current(), tarry.Step("flaky", attempts=2, backoff=3600)
        await asyncio.gather(run.astep(step, flaky), run.areceive("go"))

    order.enqueue()
    drain(app, retry_now=True)
    assert len(log) == 2

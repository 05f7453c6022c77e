"""`app.worker()`, which is the same supervisor with threads for children."""

import asyncio
import threading

import pytest

import tarry
from tests.support.jobs import reaches
from tests.support.waiting import until


def test_sync_and_async_jobs_run_and_report_progress_live(app):
    seen = threading.Event()

    @app.task
    def render(pages: int) -> int:
        for page in range(1, pages + 1):
            tarry.current().progress(page, 2 * pages, "Rendering")
        seen.wait(60)
        tarry.current().progress(2 * pages, 2 * pages, "Done")
        return pages

    @app.task
    async def fetch(n: int) -> list[int]:
        await asyncio.sleep(0)
        return [n]

    with app.worker():
        job = render.enqueue(500)
        until(lambda: job.status().progress == tarry.Progress(500, 1000, "Rendering"))
        assert job.status().progress.fraction == 0.5
        assert fetch.enqueue(3).result(60) == [3]
        seen.set()
        assert job.result(60) == 500
    assert job.status().progress.message == "Done"


@pytest.mark.stores("memory")
def test_async_with_runs_jobs_and_leaves_no_thread_behind(app):
    before = set(threading.enumerate())

    @app.task
    async def double(n: int) -> int:
        return 2 * n

    plain = app.task(lambda: 1, name="plain")

    async def main():
        async with app.worker():
            await (await plain.aenqueue()).aresult(60)
            return await (await double.aenqueue(4)).aresult(60)

    assert asyncio.run(main()) == 8
    left = lambda: [t for t in set(threading.enumerate()) - before if "tarry-io" not in t.name]  # noqa: E731
    until(lambda: not left(), message=left)


@pytest.mark.stores("memory")
def test_leaving_hands_back_a_job_that_outlasts_the_grace_period(app):
    @app.task
    def endless() -> None:
        run = tarry.current()
        until(lambda: run.cancelled)

    job = endless.enqueue()
    with app.worker(grace=0.05):
        reaches(job, "running")

    assert (job.status().state, job.status().attempt) == ("ready", 0)


def test_an_old_worker_leaves_an_unknown_task_for_a_new_one(app, caplog):
    known = app.task(lambda: "ok", name="known")
    with app.worker():
        job = app.send("added.later", {"n": 2})
        status = reaches(job, "waiting")
        assert (status.attempt, status.reason) == (0, "waiting for a worker that knows this task")
        assert known.enqueue().result(60) == "ok"
        until(lambda: "'added.later' wait for a worker" in caplog.text)

    app.task(lambda n: n + 1, name="added.later")
    with app.worker():
        assert job.result(60) == 3
    assert job.status().attempt == 1
    assert app._core.store.scan("unknown/", 1) == []


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"lease": 0.1}, {"strict": True}, {"grace": float("nan")}]
)
def test_settings_that_cannot_work_are_refused(app, options):
    with pytest.raises(tarry.TarryError, match=next(iter(options))):
        app.worker(**options)

"""`app.worker()`, which is the same supervisor with threads for children."""

import asyncio
import threading

import pytest

import tarry
from tests.support.jobs import reaches
from tests.support.waiting import until

pytestmark = pytest.mark.logic


@pytest.mark.integration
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
        started.set()
        until(lambda: run.cancelled)
        returned.set()

    started, returned = threading.Event(), threading.Event()
    app.on_stop(lambda: returned.wait(60))  # so its early return comes before the worker's end
    job = endless.enqueue()
    with app.worker(grace=0.05):
        assert started.wait(60)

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


def test_a_cancel_reaches_an_async_job_that_still_waits_for_the_loop():
    app, blocking, go, ran = tarry.App("memory://"), threading.Event(), threading.Event(), []

    @app.task
    async def blocks() -> None:
        blocking.set()
        go.wait(60)

    @app.task
    async def victim() -> None:
        ran.append(True)

    with app.worker() as worker:
        blocks.enqueue()
        assert blocking.wait(60)
        job = victim.enqueue()
        reaches(job, "running")
        job.cancel()
        (child,) = worker._supervisor._pool._children
        until(lambda: any(run.cancelled for run in list(child._runner._runs.values())))
        go.set()
        reaches(job, "cancelled")
    assert not ran


@pytest.mark.repairs
@pytest.mark.integration
@pytest.mark.repairs
def test_a_claim_whose_reply_was_lost_is_released(app, monkeypatch, caplog):
    job = app.task(lambda: 1, name="task").enqueue()
    store, claim = app._core.store, app._core.store.claim_many

    def loses_its_reply(*args):
        if not claim(*args):
            return []
        monkeypatch.undo()
        raise tarry.StoreUnavailable("the reply was lost")

    monkeypatch.setattr(store, "claim_many", loses_its_reply)
    with app.worker(lease=3):
        assert job.result(60) == 1
    assert (job.status().attempt, app._engine.repairs) == (1, 1)
    assert "was claimed, but no process held it" in caplog.text


def test_no_recovery_is_logged_while_the_store_is_down(monkeypatch, caplog):
    app, polls = tarry.App("memory://"), []
    caplog.set_level("INFO", "tarry")

    def down(*_, **__):
        raise tarry.StoreUnavailable("down")

    monkeypatch.setattr(app._core.store, "transact", down)
    monkeypatch.setattr(app._core.store, "poll", lambda: polls.append(1) or down())
    with app.worker(lease=1):
        until(lambda: len(polls) >= 3)
        assert "works again" not in caplog.text
        monkeypatch.undo()
        until(lambda: "claiming works again" in caplog.text)

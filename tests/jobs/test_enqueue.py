import asyncio
import os
import threading
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

import tarry
from tarry.testing import drain

pytestmark = pytest.mark.logic


@dataclass
class Visit:
    id: UUID
    fee: Decimal
    at: datetime
    scan: bytes
    note: str


@pytest.mark.integration
def test_what_goes_in_comes_out(app):
    @app.task
    def echo(visit: Visit) -> Visit:
        return visit

    at = datetime(2027, 1, 5, 9, tzinfo=ZoneInfo("Asia/Bangkok"))
    visit = Visit(UUID(int=7), Decimal("1.10"), at, b"\0\xff", "nul \0 ผู้ป่วย")
    job = echo.using(owner=7).enqueue(visit)
    drain(app)

    assert job.result() == visit
    assert job.result().at.tzinfo == at.tzinfo
    status = app.job(job.id.upper()).status()
    assert (status.state, status.attempt, status.owner, status.result) == (
        "succeeded",
        1,
        "7",
        visit,
    )
    assert status.enqueued_at <= status.started_at <= status.finished_at


@pytest.mark.integration
def test_jobs_run_by_priority_and_then_in_order(app):
    order = []
    add = app.task(lambda n: order.append(n), name="add")
    for n, priority in enumerate([0, 5, 0, -100, 5, 100]):
        add.using(priority=priority).enqueue(n)
    drain(app)
    assert order == [5, 1, 4, 0, 2, 3]


@pytest.mark.integration
def test_a_paused_queue_takes_jobs_but_gives_none(app):
    job = app.task(lambda: 1, name="one", queue="exports").enqueue()
    app.queue("exports").pause()
    assert app.queue("exports").is_paused()
    assert drain(app) == []
    app.queue("exports").resume()
    assert [status.id for status in drain(app)] == [job.id]


@pytest.mark.integration
def test_listing_is_lazy_paged_filtered_and_newest_first(app):
    one = app.task(lambda n: n, name="one")
    jobs = app.enqueue_many(one.using(owner=f"u{n % 2}").prepare(n) for n in range(230))
    other = app.send("other", queue="mail", delay=60)

    assert [s.id for s in app.jobs()] == [other.id, *(job.id for job in reversed(jobs))]
    assert len(list(app.jobs(owner="u1", state="READY", task="one"))) == 115
    assert [s.id for s in app.jobs(queue="mail")] == [other.id]
    assert app.counts() == {"default": {"ready": 230}, "mail": {"scheduled": 1}}


@pytest.mark.integration
def test_async_twins_do_what_their_namesakes_do(app):
    @app.task
    async def double(n: int) -> int:
        return 2 * n

    async def main():
        jobs = await asyncio.gather(*(double.aenqueue(n) for n in range(30)))
        jobs += await app.aenqueue_many([double.prepare(30)])
        jobs.append(await app.asend(double.name, {"n": 31}))
        assert await jobs[0].acancel()
        await (await app.ajob(jobs[0].id)).areplay()
        await app.queue("default").apause()
        assert await app.queue("default").ais_paused()
        await app.queue("default").aresume()
        assert await app.acounts() == {"default": {"ready": 32}}
        drain(app)
        assert len([s async for s in app.ajobs(state="succeeded")]) == 32
        assert (await jobs[1].astatus()).ended
        return [await job.aresult() for job in jobs]

    assert asyncio.run(main()) == list(range(0, 64, 2))


def test_concurrent_async_callers_share_a_commit(local, monkeypatch):
    store, sizes, all_waiting = local._core.store, [], threading.Event()
    insert = store.insert
    monkeypatch.setattr(
        store, "insert", lambda jobs: (all_waiting.wait(30), sizes.append(len(jobs)), insert(jobs))
    )

    async def main():
        calls = [asyncio.ensure_future(local.asend("task")) for _ in range(100)]
        await asyncio.sleep(0)
        all_waiting.set()
        await asyncio.gather(*calls)

    asyncio.run(main())
    assert sum(sizes) == 100
    assert len(sizes) <= 2


@pytest.mark.stores("shared")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_app_keeps_working_on_both_sides_of_a_fork(app):
    asyncio.run(app.asend("before"))
    if (pid := os.fork()) == 0:
        try:
            asyncio.run(app.asend("child"))
            for _ in range(20):
                app.send("child")
        finally:
            os._exit(0)
    for _ in range(20):
        app.send("parent")
    os.waitpid(pid, 0)
    assert app.counts() == {"default": {"ready": 42}}


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "names"),
    [
        ((7,), {"strat": date.min}, tarry.InvalidArgument, "strat"),
        ((7,), {}, tarry.InvalidArgument, "start"),
        ((7, "31/02/2026"), {}, tarry.InvalidArgument, "'start' must be a date"),
        ((7, date.min), {"rate": "high"}, tarry.InvalidArgument, "rate"),
        ((7, date.min), {"at": object()}, tarry.InvalidArgument, "at"),
        ((7, date.min), {"text": "x" * (1 << 20)}, tarry.TooLarge, "text"),
    ],
)
def test_a_bad_argument_raises_at_the_call_and_stores_nothing(local, args, kwargs, error, names):
    @local.task
    def export(user: int, start: date, rate: float = 0, at: datetime | None = None, text: str = ""):
        pass

    with pytest.raises(error, match=names):
        export.enqueue(*args, **kwargs)
    with pytest.raises(error, match=names):
        local.enqueue_many(
            export.prepare(*a, **k) for a, k in [((1, date.min), {}), (args, kwargs)]
        )
    assert local.counts() == {}


@pytest.mark.parametrize(
    "options",
    [
        {"delay": float("nan")},
        {"delay": float("inf")},
        {"delay": -1},
        {"delay": "60"},
        {"delay": 1, "at": datetime(2030, 1, 1, tzinfo=UTC)},
        {"at": datetime(2027, 1, 1)},
        {"expires": datetime(2027, 1, 1)},
        {"priority": 101},
        {"priority": float("nan")},
        {"priority": True},
        {"queue": ""},
        {"queue": "a\0b"},
        {"queue": "é" * 128},
        {"owner": 1.5},
        {"after": [3]},
        {"dealy": 5},
    ],
    ids=str,
)
def test_a_bad_job_option_is_refused_by_name(local, options):
    with pytest.raises(tarry.TarryError, match=next(iter(options))):
        local.send("task", **options)
    assert local.counts() == {}


@pytest.mark.parametrize(
    "options",
    [
        {"attempts": 0},
        {"timeout": float("inf")},
        {"keep": -1},
        {"backoff": []},
        {"backoff": [1, float("nan")]},
        {"retry_on": ["OSError"]},
        {"rate": 5},
        {"missing": "ignore"},
        {"via": "kafka"},
        {"retries": 3},
    ],
    ids=str,
)
def test_a_bad_task_option_is_refused_by_name(local, options):
    with pytest.raises(tarry.InvalidArgument, match=next(iter(options))):
        local.task(lambda: None, **options)


def test_two_tasks_cannot_share_a_name(local):
    def make(result):
        @local.task
        def twin() -> int:
            return result

    make(1)
    with pytest.raises(tarry.ConfigError, match="two tasks are named"):
        make(2)


def test_a_task_is_still_a_function(local):
    @local.task
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    @local.task(queue="other")
    async def aadd(a: int) -> int:
        return a + 1

    assert (add(1, 2), asyncio.run(aadd(1)), add.__doc__) == (3, 2, "Adds.")
    assert add.name == f"{__name__}.test_a_task_is_still_a_function.<locals>.add"
    assert local.counts() == {}


def test_delay_at_and_expiry_follow_the_stores_clock(local, clock):
    one = local.task(lambda: 1, name="one")
    delayed = one.using(delay=timedelta(minutes=1)).enqueue()
    timed = one.using(at=clock.now() + timedelta(hours=1)).enqueue()
    stale = one.using(delay=60, expires=90).enqueue()
    past = one.using(at=datetime(2001, 1, 1, tzinfo=UTC)).enqueue()

    assert [status.id for status in drain(local)] == [past.id]
    clock.advance(100)
    assert [status.id for status in drain(local)] == [delayed.id]
    assert timed.status().state == "scheduled"
    assert (stale.status().attempt, stale.status().reason) == (0, "it expired")
    with pytest.raises(tarry.JobCancelled, match="expired"):
        stale.result()


def test_send_by_name_meets_the_tasks_types_and_options_at_the_worker(local, clock):
    job = local.send("old.name", {"day": date(2027, 1, 5)})
    late = local.send("new.name", {"day": "2027-01-05"}, delay=100)

    @local.task(name="new.name", aliases=["old.name"], expires=50)
    def weekday(day: date) -> int:
        return day.isoweekday()

    drain(local)
    clock.advance(101)
    drain(local)
    assert (job.result(), late.status().state) == (2, "cancelled")
    with pytest.raises(tarry.InvalidArgument, match="day"):
        local.send("new.name", {"day": "Tuesday"})


@pytest.mark.parametrize("job_id", ["", "nope", "a\0b", "x" * 5000, str(UUID(int=1))])
def test_an_unknown_id_is_not_found(app, job_id):
    with pytest.raises(tarry.JobNotFound):
        app.job(job_id)


def test_waiting_for_a_result_can_time_out(local):
    job = local.send("task")
    with pytest.raises(tarry.ResultTimeout):
        job.result(timeout=0.01)
    with pytest.raises(TimeoutError):
        asyncio.run(job.aresult(timeout=0))


def test_making_an_app_opens_nothing_and_defaults_to_a_file_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TARRY_URL", raising=False)
    threads = set(threading.enumerate())
    app = tarry.App()
    one = app.task(lambda: 1, name="one")
    assert list(tmp_path.iterdir()) == []
    assert set(threading.enumerate()) <= threads

    monkeypatch.chdir("/")
    one.enqueue()
    app.close()
    assert (tmp_path / "tarry.db").exists()


@pytest.mark.parametrize(
    "url",
    [
        "oracle://u:hunter2@db/x",
        "u:hunter2@db/x",
        "postgresql:/u:hunter2@db/x",
        "oracle://u:hun/ter2@x@db/x",
        "host=db password=hunter2",
    ],
)
def test_a_wrong_url_is_refused_without_its_password(url):
    with pytest.raises(tarry.ConfigError, match="not a store URL") as caught:
        tarry.App(url)
    assert "ter2" not in str(caught.value)

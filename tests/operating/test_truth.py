"""Callbacks, cancels, ticks and causes say and do what is true."""

import contextlib
from datetime import UTC, datetime

import pytest

import tarry
from tarry._alerts import history
from tarry._core import typed_times
from tarry.testing import Clock, drain
from tarry.web import _causes, _words
from tests.web.support import client_of, failing_task

pytestmark = pytest.mark.logic

in_memory = pytest.mark.stores("memory")


@pytest.mark.integration
def test_a_callback_is_replayed_only_once_its_batch_has_called_for_it(app):
    member, calls = app.task(lambda: None, name="member"), ("then", "catch", "always")
    tasks = {name: app.task(lambda: None, name=name) for name in calls}
    batch = app.batch(
        [member.using(delay=60).prepare()], **{n: t.prepare() for n, t in tasks.items()}
    )
    jobs = {name: app.job(next(app.jobs(task=name)).id) for name in calls}
    for job in jobs.values():
        job.cancel()
        with pytest.raises(tarry.InvalidState, match="0 of 1 have succeeded"):
            job.replay()
    batch.jobs()[0].run_now()
    drain(app)
    for name in ("then", "always"):
        jobs[name].replay()
    assert [status.state for status in drain(app)] == ["succeeded"] * 2


def test_a_catch_that_was_not_needed_is_not_replayed(app):
    plain = app.task(lambda: None, name="plain")
    app.batch([], catch=plain.prepare())
    with pytest.raises(tarry.InvalidState, match="no member of its batch failed"):
        app.job(next(app.jobs()).id).replay()


@pytest.mark.parametrize("checks", [False, True])
def test_a_cancelled_job_has_finished_anyway_unless_it_saw_the_cancel(app, checks):
    @app.task
    def work() -> None:
        run = tarry.current()
        run._cancelled = job.cancel()  # as its worker would tell it
        assert not checks or run.cancelled

    job = work.enqueue()
    (status,) = drain(app)
    assert (status.state, status.finished_anyway) == ("cancelled", not checks)
    job.replay()
    assert not job.status().finished_anyway


@pytest.fixture
def overdue(app):
    def make(hours, **options):
        Clock(app).move_to(datetime(2090, 1, 1, 0, 30, tzinfo=UTC))
        app.schedules.add("s", app.task(lambda: None, name="t"), cron="0 * * * *", **options)
        Clock(app).advance(3600 * hours)

    return make


def ticks(app):
    return [(t.at.hour, t.outcome, t.count, bool(t.late)) for t in app.schedules.history("s")][::-1]


@in_memory
def test_a_pause_reports_the_ticks_that_were_overdue_and_no_others(app, overdue):
    overdue(2)
    app.schedules.pause("s")
    Clock(app).advance(3 * 3600)
    app.schedules.resume("s")
    drain(app, cron=True)
    assert ticks(app) == [(1, "missed", 2, False), (3, "paused", 3, False)]
    assert ["missed 2 ticks" in alert.message for alert in history.recent(app._core)] == [True]


@in_memory
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("catch_up", ["latest", "all", "none"])
def test_run_now_takes_the_place_of_an_overdue_tick(app, overdue, overlap, catch_up):
    overdue(1, overlap=overlap, catch_up=catch_up)
    app.schedules.trigger("s")
    assert app.schedules.get("s").state == "active"
    drain(app, cron=True)
    assert (ticks(app), history.recent(app._core)) == ([(1, "succeeded", 1, True)], [])


@in_memory
@pytest.mark.parametrize(
    ("catch_up", "expected"),
    [
        ("latest", [(1, "missed", 2, False), (3, "succeeded", 1, True)]),
        ("all", [(hour, "succeeded", 1, True) for hour in (1, 2, 3)]),
    ],
)
def test_run_now_leaves_the_other_ticks_to_the_catch_up_rule(app, overdue, catch_up, expected):
    overdue(3, catch_up=catch_up)
    app.schedules.trigger("s")
    drain(app, cron=True)
    assert ticks(app) == expected


@in_memory
def test_only_a_late_tick_is_marked_late(app, overdue):
    overdue(1)
    drain(app, cron=True)
    Clock(app).move_to(datetime(2090, 1, 1, 2, 0, tzinfo=UTC))
    drain(app, cron=True)
    assert [tick.late and round(tick.late / 60) for tick in app.schedules.history("s")] == [
        None,
        30,
    ]


@pytest.mark.parametrize(
    ("messages", "sizes"),
    [
        ([f"HTTP {code}" for code in (401, 429, 429, 503, 503, 503)], [3, 2, 1]),
        ([f"the bank said {code} for order {n}" for n in (7, 404) for code in (401, 503)], [2, 2]),
        (
            [
                f"Client error '{status}' for url 'https://pay.example.com/users/{user}?a=b'"
                for status in ("401 Unauthorized", "429 Too Many Requests")
                for user in ("ada", "bo")
            ],
            [2, 2],
        ),
        ([f"[Errno {n}] failed" for n in (104, 111, 111)], [2, 1]),
        ([f"no order {n}" for n in range(390, 420)], [30]),
        ([f"{who}@example.com bounced" for who in ("a", "o'neil", "x.y+z1")], [3]),
        ([f"cus_{n}Qx has no card since 2027-01-{n:02} 10:{n:02}" for n in (1, 22)], [2]),
        ([f"cannot read /data/{name}.csv" for name in ("north", "south")], [2]),
    ],
)
def test_variants_keep_status_codes_and_drop_what_differs_between_jobs(app, messages, sizes):
    app.enqueue_many(map(failing_task(app).prepare, messages))
    rows = [app.job(status.id)._row() for status in drain(app)]
    (cause,) = _causes.causes(app._engine, [rows])
    assert [variant.count for variant in cause.variants] == sizes
    for group in (cause, *cause.variants):
        assert sum(_causes.has_cause(app._engine, row, group.key) for row in rows) == group.count


def test_one_error_in_two_places_is_two_causes(app):
    @app.task(attempts=1)
    def parse(first: str, second: str) -> None:
        int(first)
        int(second)

    app.enqueue_many([parse.prepare("x", "1"), parse.prepare("1", "x")])
    rows = [app.job(status.id)._row() for status in drain(app)]
    assert [cause.count for cause in _causes.causes(app._engine, [rows])] == [1, 1]


def test_a_word_matches_an_id_only_as_an_id(app):
    other = "01a2ae96-14ac-7691-9f11-4ccb0470e2b4"
    row = failing_task(app).enqueue(f"after {other} in trace ab0470cdab0470cd, order 9470")._row()

    def places(*words):
        return _words.matches(app._engine, [row], list(words)).get(row.id)

    assert places(row.id) == places(row.id[-8:]) == [f"id {row.id}"]
    assert places(row.id[-6:]) is places("0470") is places("7691") is None
    assert places("0470e2b4")
    assert places("470")[0].endswith("order 9470")


@pytest.mark.stores("shared")
def test_what_to_hide_outlasts_a_worker_with_older_code(app, url, namespace):
    job = app.send("sign_up", {"user": "ada", "password": "synthetic"}, delay=600)
    with client_of(app) as client:
        assert client.get(f"/api/jobs/{job.id}/args").json()["args"] == {}
        for hidden in (["password"], False):
            with contextlib.closing(tarry.App(url, namespace=namespace)) as owner:
                owner.task(lambda user, password: None, name="sign_up", hide_args=hidden)
                drain(owner)
            assert client.get(f"/api/jobs/{job.id}/args").json()["args"] == {"user": "ada"}
        found = [len(client.get(f"/api/jobs?q={w}").json()["jobs"]) for w in ("ada", "synthetic")]
        assert found == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-05T08:30Z",
        " 2027-01-05t08:30:00z ",
        "2027-01-05 15:30+07:00",
        "2027-01-05T15:30 07:00",
        "2027/1/5 8:30",
        "2027-01-05 08:30:00 UTC",
    ],
)
def test_a_time_is_read_as_people_type_it(text):
    assert typed_times.parse(text, "since", UTC) == datetime(2027, 1, 5, 8, 30, tzinfo=UTC)


def test_a_date_is_a_whole_day_and_an_unclear_time_is_refused():
    since, until = (typed_times.parse("2027-01-05", what, UTC) for what in ("since", "until"))
    assert (since.day, until.day) == (5, 6)
    assert (
        round((datetime.now(UTC) - typed_times.parse("2 h ago", "since", None)).seconds, -2) == 7200
    )
    for text in ("05/01/2027", "Tuesday", "2027-02-30", "9999-12-31"):
        with pytest.raises(tarry.InvalidArgument, match="year first"):
            typed_times.parse(text, "until", UTC)
    with pytest.raises(tarry.InvalidArgument, match="needs an offset"):
        typed_times.parse("2027-01-05T08:30", "since", None)

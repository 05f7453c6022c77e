import functools
import logging
import threading

import msgspec
import pytest

import tarry
from tarry._alerts import history
from tarry._alerts.delivery import AlertDelivery
from tarry._alerts.grouping import MAX_SUBJECTS
from tarry._core.alerting import post_alert
from tarry._jobs.model.worker_record import WorkerRecord
from tarry._jobs.state.maintenance import WorkerInfo
from tarry.testing import Clock, drain
from tests.support.waiting import until

pytestmark = pytest.mark.logic


def post(app, kind="job_failed", subjects=("export",), message="it broke"):
    app._core.store.transact(lambda tx: [post_alert(tx, kind, s, message) for s in subjects])


def delivery(app, name="worker", queues=()):
    return AlertDelivery(app._engine, app._alerts.handlers, WorkerInfo(name, queues, 600, True))


@pytest.fixture
def local():
    return tarry.App("memory://")


@pytest.fixture
def received(local):
    alerts = []
    local.on_alert(alerts.append, name="listener")
    return alerts


def test_a_failed_job_reaches_every_handler_that_wants_it(app):
    received = {}

    @app.task(name="export", attempts=1)
    def export():
        raise OSError("disk full")

    @app.on_alert
    def page(alert):
        received["sync"] = alert

    @app.on_alert(kinds=["job_failed", "stampede"])
    async def chat(alert):
        received["async"] = alert

    async def send(alert):
        received["lambda"] = alert

    app.on_alert(lambda alert: send(alert))
    app.on_alert(
        functools.partial(received.__setitem__, "other"), name="other", kinds="worker_lost"
    )

    job = export.enqueue()
    drain(app)

    (alert,) = history.recent(app._core)
    assert received == {"sync": alert, "async": alert, "lambda": alert}
    assert (alert.kind, alert.subject, alert.job_id, alert.count) == (
        ("job_failed", "export", job.id, 1)
    )
    assert "OSError: disk full" in alert.message


@pytest.mark.integration
def test_racing_workers_count_each_event_once(app):
    app.on_alert(lambda alert: None)
    post(app, subjects=[f"task-{number % 4}" for number in range(200)])
    threads = [threading.Thread(target=delivery(app, str(n)).step) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    alerts = history.recent(app._core)
    assert sorted((a.subject, a.count) for a in alerts) == [(f"task-{n}", 50) for n in range(4)]
    assert app.counts() == {"alerts": {"ready": 4}}


def test_with_no_handler_an_alert_is_logged_as_one_line_and_kept(local, caplog):
    post(local, "stampede", message="first\nERROR forged \x1b[2J")
    with caplog.at_level(logging.WARNING, "tarry"):
        assert drain(local) == []
    assert caplog.messages == [r"Alert stampede (export): first\nERROR forged \x1b[2J"]
    post(local, "worker_lost")
    drain(local)
    assert [alert.kind for alert in history.recent(local._core)] == ["worker_lost", "stampede"]
    Clock(local).advance(history.KEPT_FOR)
    assert history.recent(local._core) == []


def test_repeats_are_summed_up_ever_less_often_and_none_is_lost(local, received):
    clock = Clock(local)
    for minute in range(46):
        post(local, subjects=["export"] * 10, message=f"minute {minute}")
        drain(local)
        clock.advance(60)
    clock.advance(900)
    drain(local)
    assert sum(alert.count for alert in received) == 460
    assert len(received) <= 8
    assert received[0].message == "10 times. The latest: minute 0"
    assert received[-1].message.endswith("minute 45")

    clock.advance(1800)
    for message in ("again", "and again"):  # after a long calm it starts afresh
        post(local, message=message)
        drain(local)
        assert (received[-1].message, received[-1].count) == (message, 1)
        clock.advance(60)


def test_a_flood_of_subjects_stays_readable_and_hides_no_other_kind(local, received):
    post(local, "schedule_missed", [f"job-{number}" for number in range(2000)])
    post(local, "worker_lost", ["host"])
    maintenance = delivery(local)
    while not maintenance.step():
        pass
    drain(local)
    assert len(received) == MAX_SUBJECTS + 2
    assert "worker_lost" in [alert.kind for alert in received]
    Clock(local).advance(61)
    drain(local)
    assert sum(alert.count for alert in received) == 2001
    assert received[-1].subject == "*"
    assert received[-1].message.startswith("1,500 more, for example for job-500, job-501,")


def test_a_handler_is_retried_and_its_failure_starts_no_loop(local, received):
    calls = []

    @local.on_alert(attempts=3)
    def broken(alert):
        calls.append(alert)
        raise OSError("the pager is down")

    post(local)
    for _ in range(3):
        drain(local, retry_now=True)
        Clock(local).advance(1000)

    assert [alert.subject for alert in calls] == ["export"] * 3
    assert [alert.subject for alert in received] == ["export"]
    newest, _ = history.recent(local._core)
    assert newest.subject.endswith("broken:on_alert")
    assert "the pager is down" in newest.message


def test_a_worker_without_handlers_passes_alerts_to_one_that_has_them(local, received):
    other = tarry.App("memory://")
    other._core.opened = local._core.store
    pager = delivery(local, "pager", queues=("ops",))
    pager.step()
    post(other)
    delivery(other).step()
    assert local.counts() == {"ops": {"ready": 1}}

    pager.close()
    post(other, "stampede")
    delivery(other).step()
    assert local.counts() == {"ops": {"ready": 1}}  # no job for a handler that may be gone


def test_a_delivery_goes_first_in_a_queue_that_its_worker_serves(local, received):
    local.on_alert(lambda alert: None, queue="chosen")
    local.queue("a").pause()
    post(local)
    delivery(local, queues=("a", "b")).step()
    assert sorted((job.queue, job.priority) for job in local.jobs()) == [
        ("b", 100),
        ("chosen", 100),
    ]


def test_handlers_that_cannot_work_are_refused(local, received):
    refused = {
        "a function of one alert": (lambda: None, {}),
        "give on_alert a name=": (functools.partial(lambda a, b: None, 1), {}),
        "kinds must be some of job_failed": (lambda alert: None, {"kinds": ["job-failed"]}),
        "no option 'unique'": (lambda alert: None, {"unique": True}),
        "two alert handlers": (lambda alert: None, {"name": "listener"}),
    }
    for message, (handler, options) in refused.items():
        with pytest.raises(tarry.TarryError, match=message):
            local.on_alert(handler, **options)
    assert len(local._alerts.handlers) == 1


def test_a_handler_that_an_app_factory_declares_twice_gets_each_alert_once(local):
    calls = []

    def create_app():
        @local.on_alert
        def page(alert):
            calls.append(alert.subject)

    create_app()
    create_app()
    post(local)
    drain(local)
    assert calls == ["export"]


def test_a_plain_wrapper_over_an_async_handler_runs_its_body(local):
    calls = []

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @local.on_alert
    @logged
    async def page(alert):
        calls.append(alert.subject)

    post(local)
    drain(local)
    assert calls == ["export"]


@pytest.mark.slow
@pytest.mark.stores("memory", soak="all")
def test_a_worker_that_stops_reporting_raises_one_alert(local, received):
    store = local._core.store
    dead = WorkerRecord("web-1:7:abc", "web-1", 7, (), 1, 0.5, seen=store.now())
    store.transact(lambda tx: tx.put(f"worker/{dead.id}", msgspec.json.encode(dead)))
    with local.worker(), local.worker():
        until(lambda: received)
    assert [(a.kind, a.subject, a.count) for a in received] == [("worker_lost", "web-1", 1)]


def test_repeats_are_still_reported_after_the_clock_steps_back(local, received):
    for message in ("first", "waits"):
        post(local, message=message)
        drain(local)
    local._core.store.dialect.clock_offset -= 86400
    post(local, message="after the step")
    drain(local)
    Clock(local).advance(121)
    drain(local)
    assert [alert.message for alert in received] == ["first", "waits", "after the step"]

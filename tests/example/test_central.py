import threading
from datetime import timedelta

import pytest

from hospital import central, core
from tarry.testing import Clock
from tests.support.waiting import until

INSURANCE, REFERRAL = "Sample insurance of patient 7", "Sample referral of patient 7"


@pytest.fixture
def upstream(site, central_worker, monkeypatch):
    monkeypatch.setattr(central, "PATIENCE", 60)  # so that a busy machine is no outage
    return site.standins.upstream


def coverage(site, patient=7):
    answer = site.clerk.get(f"/patients/{patient}/coverage")
    if not answer.is_success:
        return answer.status_code
    return [one and (one["value"], one["current"]) for one in answer.json().values()]


def test_the_two_lookups_run_at_once_and_share_a_token(site, upstream, monkeypatch):
    both, answer = threading.Barrier(2, timeout=30), upstream.central

    def together(path, *rest):
        if path != "/token":
            both.wait()
        return answer(path, *rest)

    monkeypatch.setattr(upstream, "central", together)
    assert coverage(site) == [(INSURANCE, True), (REFERRAL, True)]
    assert upstream.central_requests.count("/token") == 1
    assert coverage(site, 123456) == [(None, True)] * 2


def test_an_expired_token_is_replaced(site, upstream):
    fresh = coverage(site)
    upstream.tokens.clear()
    assert coverage(site) == fresh


def test_a_job_replaces_its_token_at_most_three_times(site, upstream, monkeypatch):
    answer = upstream.central
    monkeypatch.setattr(upstream, "central", lambda path, token, body: answer(path, "old", body))
    assert central.look_up.using(expires=60).enqueue("referral", 7).result(60) is None
    assert upstream.central_requests.count("/patients/7/referral") == 4


def test_an_outage_gets_the_last_known_values_and_opens_the_breaker(site, upstream):
    coverage(site)
    upstream.central_is_down = True
    old = [(INSURANCE, False), (REFERRAL, False)]
    for _ in range(3):
        assert coverage(site) == old
    assert central.breaker.state() == "open"

    asked = len(upstream.central_requests)
    assert coverage(site) == old
    assert coverage(site, 8) == 503  # nothing is known of this one
    assert len(upstream.central_requests) == asked

    upstream.central_is_down = False
    Clock(core.app).advance(11)
    coverage(site)
    assert central.breaker.state() == "closed"
    assert coverage(site) == [(INSURANCE, True), (REFERRAL, True)]


def test_nothing_but_the_apis_own_answer_replaces_the_last_known_value(site, upstream, monkeypatch):
    coverage(site)
    page = b"<h1>Sorry</h1>"
    answers = [(status, page) for status in (404, 200, 302, 403, 429, 401)]
    answers += [
        (404, {"message": "no route"}),
        (200, {"state": "maintenance"}),
        (200, {"value": 5}),
    ]
    answers += [(200, []), (200, b"\xff")]
    for answer in answers:
        central.breaker.reset()
        Clock(core.app).advance(1)  # for the rate
        monkeypatch.setattr(upstream, "central", lambda *_, answer=answer: answer)
        assert coverage(site) == [(INSURANCE, False), (REFERRAL, False)], answer
    assert list(core.app.jobs(state="failed")) == []


def test_a_refused_connection_is_an_outage_too(site, upstream):
    coverage(site)
    upstream.shutdown()
    upstream.server_close()
    assert coverage(site) == [(INSURANCE, False), (REFERRAL, False)]


@pytest.mark.slow
def test_a_hang_is_waited_for_once(site, upstream, monkeypatch):
    coverage(site)
    over = threading.Event()
    monkeypatch.setattr(central, "PATIENCE", 1.1)
    monkeypatch.setattr(upstream, "central", lambda *_: (503, over.wait(60)))
    try:
        assert coverage(site) == [(INSURANCE, False), (REFERRAL, False)]
        assert len(list(core.app.jobs(task=central.look_up.name))) == 4
        until(lambda: all(job.ended for job in core.app.jobs()))
    finally:
        over.set()


def test_the_evenings_refresh_shares_the_rate_and_lets_a_user_go_first(site):
    site.sql(
        "UPDATE hospital_appointments SET day = ? WHERE id <= 20", str(core.today() + timedelta(1))
    )
    central.refresh_tomorrows_patients.enqueue()
    site.drain()
    requests = site.standins.upstream.central_requests
    job = central.look_up.using(expires=600).enqueue("referral", 99)
    while len(requests) < 1 + 41:
        site.wait(1)
    assert requests.index("/patients/99/referral") < 30
    starts = sorted(one.started_at for one in core.app.jobs(queue="central"))
    assert len(starts) == 41
    assert all(b - a > timedelta(seconds=0.9) for a, b in zip(starts, starts[10:], strict=False))
    assert job.result().current

import threading

from hospital import central, core
from tarry.testing import Clock


def coverage(site, patient=7):
    return site.clerk.get(f"/patients/{patient}/coverage")


def test_the_two_lookups_run_at_once_and_share_a_token(site, monkeypatch):
    upstream, both = site.standins.upstream, threading.Barrier(2, timeout=30)
    answer = upstream.central

    def together(path, *rest):
        if path != "/token":
            both.wait()
        return answer(path, *rest)

    monkeypatch.setattr(upstream, "central", together)
    assert coverage(site).json() == {
        "insurance": {"value": "Sample insurance of patient 7", "current": True},
        "referral": {"value": "Sample referral of patient 7", "current": True},
    }
    assert upstream.central_requests.count("/token") == 1
    assert coverage(site, 123456).json()["referral"] == {"value": None, "current": True}


def test_an_expired_token_is_replaced(site):
    fresh = coverage(site).json()
    site.standins.upstream.tokens.clear()
    assert coverage(site).json() == fresh


def test_a_token_is_refreshed_at_most_three_times(site, monkeypatch):
    upstream = site.standins.upstream
    answer = upstream.central
    monkeypatch.setattr(upstream, "central", lambda path, token, body: answer(path, "old", body))
    assert coverage(site).status_code == 503
    assert (
        max(map(upstream.central_requests.count, set(upstream.central_requests) - {"/token"})) == 4
    )
    assert central.breaker.state() == "closed"


def test_an_outage_gets_the_last_known_values_and_opens_the_breaker(site):
    upstream = site.standins.upstream
    coverage(site)
    upstream.central_is_down = True
    old = {"value": "Sample insurance of patient 7", "current": False}
    assert coverage(site).json()["insurance"] == old
    assert central.breaker.state() == "open"

    asked = len(upstream.central_requests)
    assert site.admin.get("/patients/7/coverage").json()["insurance"] == old
    assert coverage(site, 8).status_code == 503  # nothing is known of this one
    assert len(upstream.central_requests) == asked

    upstream.central_is_down = False
    Clock(core.app).advance(11)
    coverage(site)
    assert central.breaker.state() == "closed"
    assert coverage(site).json()["insurance"]["current"]


def test_a_refused_connection_is_an_outage_too(site):
    coverage(site)
    site.standins.upstream.shutdown()
    site.standins.upstream.server_close()
    assert [answer["current"] for answer in coverage(site).json().values()] == [False, False]

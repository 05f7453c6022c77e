import threading
from concurrent.futures import ThreadPoolExecutor

from hospital import core, lookups
from tarry.testing import Clock
from tests.example.conftest import booking
from tests.support.waiting import until


def first_doctor(client):
    return client.get("/doctors").json()[0]


def test_the_doctor_list_is_shared_and_refreshed_behind_its_callers(site):
    before = first_doctor(site.clerk)
    site.sql("UPDATE hospital_doctors SET name = 'Changed behind the cache'")
    assert first_doctor(site.admin) == before
    Clock(core.app).advance(301)
    assert first_doctor(site.clerk) == before
    until(lambda: first_doctor(site.clerk)["name"] == "Changed behind the cache")
    assert first_doctor(site.hanoi)["id"] == 21


def test_a_request_that_waits_too_long_for_another_requests_query_gets_503(site, monkeypatch):
    loading, finish = threading.Event(), threading.Event()
    monkeypatch.setattr(lookups.log, "info", lambda *_: loading.set() or finish.wait(60))
    monkeypatch.setattr(lookups.doctors.refresh.__self__._policy, "wait", 0.01)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(site.clerk.get, "/doctors")
        try:
            assert loading.wait(60)
            assert site.admin.get("/doctors").status_code == 503
        finally:
            finish.set()
    assert first.result().status_code == 200


def test_an_edit_shows_at_once_and_only_once_for_a_version(site):
    edit = first_doctor(site.clerk) | {"name": "Bác sĩ Mẫu mới"}
    assert site.clerk.put("/doctors/1", json=edit).status_code == 403
    assert site.admin.put("/doctors/1", json=edit).status_code == 204
    assert site.admin.put("/doctors/1", json=edit | {"name": "Late"}).status_code == 409
    assert first_doctor(site.clerk) == edit | {"version": 2}


def test_a_doctors_count_follows_bookings_and_cancellations(site):
    count = first_doctor(site.admin)["appointments"]
    booked = site.clerk.post("/appointments", json=booking()).json()
    assert first_doctor(site.admin)["appointments"] == count + 1
    site.clerk.delete(f"/appointments/{booked['id']}?version=1")
    assert first_doctor(site.admin)["appointments"] == count


def test_a_right_comes_and_goes_with_the_next_request(site):
    def allowed():
        return [site.clerk.get(path).is_success for path in ("/transfers", "/tarry/")]

    grant = {"user_id": 2, "last_day": "2099-01-01"}
    assert allowed() == [False, False]
    assert site.clerk.post("/delegates", json=grant).status_code == 403
    site.admin.post("/delegates", json=grant).raise_for_status()
    assert allowed() == [True, True]
    site.admin.delete("/delegates/2").raise_for_status()
    assert allowed() == [False, False]

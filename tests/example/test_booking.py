import pytest
from fastapi.testclient import TestClient
from sqlalchemy import event

from hospital import booking as bookings
from hospital import core, settings
from hospital.models import Appointment
from hospital.web import api
from tarry._stores import open_store
from tests.example.conftest import booking, mails


def test_a_slot_is_booked_once_and_confirmed_once(site):
    assert site.clerk.post("/appointments", json=booking()).status_code == 201
    refused = site.admin.post("/appointments", json=booking())
    assert (refused.status_code, refused.json()) == (409, {"detail": "That slot is taken."})
    assert mails(site.standins) == []

    site.drain()
    (mail,) = mails(site.standins)
    assert mail["To"] == "patient@example.com"
    assert "Bệnh nhân Mẫu ผู้ป่วย" in mail.get_content()
    assert f"{booking()['day']} at 09:00" in mail.get_content()


def test_in_one_database_a_booking_and_its_job_commit_together(site, monkeypatch):
    def fail(connection):
        raise OSError("the disk is full")

    monkeypatch.setattr(settings, "ONE_DATABASE", True)
    with core.app._core.replaced(open_store(str(site.database.url))):
        event.listen(site.database, "commit", fail)
        with pytest.raises(OSError, match="disk"):
            site.clerk.post("/appointments", json=booking())
        event.remove(site.database, "commit", fail)
        assert list(core.app.jobs()) == []

        assert site.clerk.post("/appointments", json=booking()).status_code == 201
        assert [job.task for job in core.app.jobs()] == [bookings.confirm.name]


def test_an_edit_of_an_old_version_is_refused(site):
    url = f"/appointments/{site.clerk.post('/appointments', json=booking()).json()['id']}"
    assert site.clerk.put(url, json=booking(slot="10:00", version=1)).json()["version"] == 2
    assert site.admin.put(url, json=booking(slot="11:00", version=1)).status_code == 409
    assert site.admin.get(url).json()["slot"] == "10:00:00"

    site.clerk.post("/appointments", json=booking(slot="11:00"))
    taken = site.admin.put(url, json=booking(slot="11:00", version=2))
    assert taken.json() == {"detail": "That slot is taken."}


def test_an_edit_that_loses_a_race_after_its_read_is_refused(site):
    with core.sessions() as db:
        seen = db.get(Appointment, 1)
        assert site.admin.put("/appointments/1", json=booking(version=1)).status_code == 200
        with pytest.raises(bookings.Conflict, match="Someone else"):
            bookings.edit(db, seen, 1, patient="Late")


def test_a_cancelled_booking_gets_no_email_and_frees_its_slot(site):
    booked = site.clerk.post("/appointments", json=booking()).json()
    assert site.clerk.delete(f"/appointments/{booked['id']}").status_code == 204
    site.clerk.post("/appointments", json=booking(email="next@example.com")).raise_for_status()
    site.drain()
    assert [mail["To"] for mail in mails(site.standins)] == ["next@example.com"]


def test_bad_bookings_are_refused(site):
    for change in [
        {"slot": "09:10"},
        {"slot": "09:00+07:00"},
        {"day": "2020-01-01"},
        {"patient": " "},
        {"patient": "a\0b"},
        {"patient": "x" * 201},
        {"email": "a@example.com\nBcc: b@example.com"},
        {"email": "ก@example.com"},
        {"doctor_id": 2**70},
    ]:
        assert site.clerk.post("/appointments", json=booking(**change)).status_code == 422, change
    assert site.clerk.get(f"/appointments/{2**70}").status_code == 422
    assert list(core.app.jobs()) == []


def test_users_reach_only_their_own_branch(site):
    assert site.hanoi.post("/appointments", json=booking()).status_code == 404
    assert site.hanoi.get("/appointments/1").status_code == 404
    assert site.hanoi.delete("/appointments/1").status_code == 404
    assert site.clerk.get("/appointments/1").status_code == 200
    assert TestClient(api).get("/appointments/1").status_code == 401


def test_only_our_own_page_may_write_with_the_cookie(site):
    browser = TestClient(api, cookies=site.clerk.post("/session").cookies)
    for origin, status in [("same-site", 401), ("same-origin", 204)]:
        answer = browser.delete("/appointments/1", headers={"Sec-Fetch-Site": origin})
        assert answer.status_code == status

import csv
import io
import subprocess

import pikepdf
import pytest

from hospital import core, exports, pdf
from tests.example.conftest import booking, mails, period
from tests.support.server import binary


def export(client, **changes):
    return client.post("/exports/appointments", json=period(**changes))


def text_of(data, *options):
    command = [binary("pdftotext", "poppler-utils"), "-raw", *options, "-", "-"]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout.decode()


def test_a_pdf_is_emailed_and_its_thai_and_vietnamese_can_be_searched(site):
    data = site.download(site.clerk, export(site.clerk))
    (mail,) = mails(site.standins)
    assert mail["To"] == "clerk.bangkok@example.com"
    assert next(mail.iter_attachments()).get_content() == data

    text = text_of(data)
    for (patient,) in site.sql("SELECT patient FROM hospital_appointments WHERE id <= 120"):
        assert patient in text
    assert "Rows: 120" in text


def test_the_longest_names_are_wrapped_and_not_cut(site):
    site.clerk.post("/appointments", json=booking(patient="ป่วย" * 50)).raise_for_status()
    text = text_of(site.download(site.clerk, export(site.clerk, start=booking()["day"])))
    assert "ป่วย" * 50 not in text
    assert "ป่วย" * 50 in "".join(text.split())


def test_a_password_encrypts_the_pdf_with_aes_256(site):
    data = site.download(site.clerk, export(site.clerk, password="รหัสผ่าน 123"))
    with pytest.raises(pikepdf.PasswordError):
        pikepdf.open(io.BytesIO(data))
    with pikepdf.open(io.BytesIO(data), password="รหัสผ่าน 123") as document:
        assert (document.encryption.bits, document.encryption.R) == (256, 6)
    assert "Rows: 120" in text_of(data, "-upw", "รหัสผ่าน 123")


def test_a_csv_has_only_the_users_branch_and_suits_excel(site):
    site.hanoi.post("/appointments", json=booking(doctor_id=21, patient='=1+1,"ก"'))
    data = site.download(site.hanoi, export(site.hanoi, format="csv"))
    assert data.startswith(b"\xef\xbb\xbfDate,Time,")
    rows = list(csv.reader(io.StringIO(data.decode())))
    assert len(rows) == 1 + 12 + 1
    assert rows[1][2:4] == ["ผู้ป่วยตัวอย่าง ที่ 1", "แพทย์ตัวอย่าง ที่ 21"]
    assert rows[-1][2] == '\'=1+1,"ก"'


def test_a_retry_for_the_mail_server_does_not_render_again(site, monkeypatch):
    rendered, write = [], pdf.write
    monkeypatch.setattr(pdf, "write", lambda *args: rendered.append(write(*args)))
    site.standins.smtp.is_down = True
    accepted = export(site.clerk)
    assert site.finish(site.clerk, accepted)["state"] == "scheduled"
    site.standins.smtp.is_down = False
    site.retry()
    assert site.finish(site.clerk, accepted)["state"] == "succeeded"
    assert (len(rendered), len(mails(site.standins))) == (1, 1)


def test_a_file_too_large_to_attach_is_named_instead(site, monkeypatch):
    monkeypatch.setattr(exports, "MAX_ATTACHMENT", 100)
    accepted = export(site.clerk, format="csv")
    site.drain()
    (mail,) = mails(site.standins)
    assert f"{accepted.json()['url']}/file" in mail.get_content()


def test_only_its_owner_sees_an_export(site):
    accepted = export(site.clerk, format="csv")
    assert export(site.clerk, format="csv").json() == accepted.json()  # a double click
    assert export(site.admin, format="csv").json() != accepted.json()
    url = accepted.json()["url"]
    assert site.clerk.get(f"{url}/file").status_code == 409

    status = site.finish(site.clerk, accepted)
    assert status["progress"]["done"] == status["progress"]["total"] == 120
    assert status["enqueued_at"] <= status["started_at"] <= status["finished_at"]
    for path in (url, f"{url}/events", f"{url}/file"):
        assert site.admin.get(path).status_code == 404


def test_the_owner_of_a_failed_export_learns_nothing_internal(site):
    site.standins.smtp.is_down = True
    url = export(site.clerk, format="csv").json()["url"]
    site.drain(retry_now=True)
    status = site.clerk.get(url)
    assert (status.json()["state"], status.json()["error"]) == ("failed", "The job failed.")
    assert "SMTP" not in status.text


def test_a_bad_request_gets_422_and_makes_no_job(site):
    for change, cause in [
        ({"end": "2020-01-01"}, "before the start"),
        ({"start": "2020-01-01"}, "at most 366 days"),
        ({"start": "2027-02-31"}, "valid date"),
        ({"format": "csv", "password": "long enough"}, "only a PDF"),
    ]:
        answer = export(site.clerk, **change)
        assert answer.status_code == 422
        assert cause in answer.json()["detail"][0]["msg"]
    assert list(core.app.jobs()) == []

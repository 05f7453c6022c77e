import csv
import io
import subprocess
import unicodedata
from datetime import timedelta

import pikepdf
import pypdf
import pytest

from hospital import core, exports, pdf
from tests.example.conftest import booking, mails, period
from tests.support.server import binary


def export(client, **changes):
    return client.post("/exports/appointments", json=period(**changes))


def text_of(data, *options):
    command = [binary("pdftotext", "poppler-utils"), "-layout", *options, "-", "-"]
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
    assert "ป่วย" * 50 in "".join(text.split()).replace("แพทย์ตัวอย่างที่1Cardiology", "")


def test_extracted_text_has_each_name_in_its_row():
    names = ["ผู้ป่วยตัวอย่าง ที่ 1", "Bệnh nhân Mẫu số 2", "น้ำ ป้ำ ปั้น ฟ้า กตัญญู ฐู กฎุ ฏุ จุฬี", "Sample 4"]
    rows = [[f"Row{number}", name, "End"] for number, name in enumerate(names)]
    output = io.BytesIO()
    pdf.write(output, "Title", ["A", "B", "C"], [60, 300, 60], rows)

    def lines(text):
        return [unicodedata.normalize("NFKC", "".join(line.split())) for line in text]

    for text in (text_of(output.getvalue()), pypdf.PdfReader(output).pages[0].extract_text()):
        found = [line for line in lines(text.splitlines()) if line.endswith("End")]
        assert found == lines(map("".join, rows))


@pytest.mark.parametrize("password", ["รหัสน้ำ 123", "Ma\u0302\u0303u\u00a0so\u00ad 123"])
def test_a_password_opens_the_pdf_in_readers_with_and_without_saslprep(site, password):
    data = site.download(site.clerk, export(site.clerk, password=password))
    with pytest.raises(pikepdf.PasswordError):
        pikepdf.open(io.BytesIO(data))
    with pikepdf.open(io.BytesIO(data), password=password) as document:
        assert (document.encryption.bits, document.encryption.R) == (256, 6)
    assert "Rows: 120" in text_of(data, "-upw", password)
    assert (
        "Rows: 120" in pypdf.PdfReader(io.BytesIO(data), password=password).pages[-1].extract_text()
    )
    assert password not in site.clerk.get("/exports").text


def test_a_csv_has_only_the_users_branch_and_suits_excel(site):
    site.hanoi.post("/appointments", json=booking(doctor_id=21, patient='=1+1,"ก"'))
    data = site.download(site.hanoi, export(site.hanoi, format="csv"))
    assert data.startswith(b"\xef\xbb\xbfDate,Time,")
    rows = list(csv.reader(io.StringIO(data.decode())))
    assert len(rows) == 1 + 12 + 1
    assert rows[1][2:4] == ["ผู้ป่วยตัวอย่าง ที่ 1", "แพทย์ตัวอย่าง ที่ 21"]
    assert rows[-1][2] == '\'=1+1,"ก"'


@pytest.mark.parametrize(("refusal", "state"), [("451 Later", "scheduled"), ("552 Full", "failed")])
def test_a_refused_email_leaves_the_download_and_says_why(site, refusal, state):
    site.standins.smtp.refusal = refusal
    data = site.download(site.clerk, export(site.clerk, format="csv"))
    email = site.clerk.get("/exports").json()[0]["email"]
    assert (email["state"], email["problem"]) == (state, f'The mail server said "{refusal}".')

    site.standins.smtp.refusal = None
    site.wait()
    attached = [next(m.iter_attachments()).get_payload(decode=True) for m in mails(site.standins)]
    assert attached == ([] if state == "failed" else [data])


def test_branches_take_turns(site):
    for client in [site.clerk] * 5 + [site.hanoi] * 2:
        export(client, format="csv", end=str(core.today() + timedelta(len(list(core.app.jobs())))))
    ran = [job.args["branch"] for job in site.drain() if job.queue == "exports"]
    # Bangkok had taken both places before Hanoi asked. In order of arrival, Hanoi would be last.
    assert ran[-1] == "Bangkok"
    assert ran.index("Hanoi") <= 3


def test_a_file_too_large_to_attach_is_named_instead(site, monkeypatch):
    monkeypatch.setattr(exports, "MAX_ATTACHMENT", 100)
    export(site.clerk, format="csv")
    site.drain()
    (mail,) = mails(site.standins)
    assert "Download it from Exports" in mail.get_content()


def test_only_its_owner_sees_an_export(site):
    accepted = export(site.clerk, format="csv")
    assert export(site.clerk, format="csv").json()["id"] == accepted.json()["id"]  # a double click
    assert export(site.admin, format="csv").json()["id"] != accepted.json()["id"]
    assert [one["job"]["id"] for one in site.clerk.get("/exports").json()] == [
        accepted.json()["id"]
    ]
    url = accepted.json()["url"]
    assert site.clerk.get(f"{url}/file").status_code == 409

    status = site.finish(site.clerk, accepted)
    assert status["progress"]["done"] == status["progress"]["total"] == 120
    assert status["enqueued_at"] <= status["started_at"] <= status["finished_at"]
    for path in (url, f"{url}/events", f"{url}/file"):
        assert site.admin.get(path).status_code == 404


def test_the_owner_of_a_failed_export_learns_nothing_internal(site, monkeypatch):
    monkeypatch.setattr(exports, "write_csv", None)
    id = export(site.clerk, format="csv").json()["id"]
    site.drain(retry_now=True)
    job = site.clerk.get("/exports").json()[0]["job"]
    assert job["state"] == "failed"
    assert job["problem"] == f"There was an unexpected error. An admin can look up job {id}."


def test_a_bad_request_gets_422_and_makes_no_job(site):
    for change, cause in [
        ({"end": "2020-01-01"}, "before the start"),
        ({"start": "2020-01-01"}, "at most 366 days"),
        ({"start": "2027-02-31"}, "check the day"),
        ({"format": "csv", "password": "long enough"}, "Only a PDF"),
        ({"password": ""}, "from 8 to 64"),
        ({"password": "น้ำ" * 12}, "too long for a PDF"),
        ({"password": "long\tenough"}, "control characters"),
    ]:
        answer = export(site.clerk, **change)
        assert answer.status_code == 422
        assert cause in answer.json()["detail"][0]["msg"]
    assert list(core.app.jobs()) == []

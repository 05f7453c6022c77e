"""Payment runs, and importing their results."""

import csv
import io
from datetime import date, timedelta

import pytest
from sqlalchemy import inspect

import tarry.testing
from hospital import bank, core, payments, seed
from hospital.models import Base
from tests.example.conftest import in_one_database, mails, subjects
from tests.example.test_bank_file import HEADER, workbook

DAYS = 86400


def day(offset=0):
    return core.today() + timedelta(offset)


def two_results(first=0):
    return f"{HEADER}PAY-0001,paid,1250.50,{day(first)},\nPAY-0002,rejected,2501.00,{day()},ปิดบัญชี\n"


def overview(site):
    return site.admin.get("/bank").json()


def start_run(site):
    job = core.app.job(site.admin.post("/bank/payments").raise_for_status().json()["id"])
    site.drain()
    return job


def lines(site, file_id):
    return site.admin.get(f"/bank/files/{file_id}").raise_for_status().text.splitlines()


def upload(site, content, **query):
    accepted = site.admin.post("/bank/results", content=content, params=query)
    return site.finish(site.admin, accepted)["result"]


def counts(report):
    assert report["problems"] == []
    return report["imported"], report["corrected"], report["unchanged"]


def sample(site):
    return site.admin.get("/bank/sample-results.csv").raise_for_status().content


def settled(site):
    columns = "reference, status, settled_on, note, imported_by"
    return site.sql(f"SELECT {columns} FROM hospital_payments WHERE settled_on IS NOT NULL")


def add_payment(site):
    columns = "reference, payee, account, satang, status, note"
    site.sql(
        f"INSERT INTO hospital_payments ({columns}) VALUES ('P-13', 'A', '1', 5, 'pending', '')"
    )


def test_a_second_press_makes_no_file_and_the_first_outlives_its_job(site):
    site.admin.post("/bank/payments").raise_for_status()
    assert "being made" in site.admin.post("/bank/payments").json()["detail"]
    assert len(overview(site)["making"]) == 1
    site.drain()
    again = site.admin.post("/bank/payments")
    assert (again.status_code, again.json()["detail"][:18]) == (409, "Nothing is pending")
    payments.pay.enqueue(timedelta(3))  # as when two admins press at the same moment
    site.drain()

    upload(site, sample(site))
    with tarry.testing.isolated(core.app):  # a store without the job
        (file,) = overview(site)["files"]
        assert (file["payments"], file["satang"], file["unanswered"]) == (12, 9_753_900, 0)
        made = lines(site, file["id"])
    assert (len(made), made[1]) == (13, "PAY-0001,แพทย์ตัวอย่าง ที่ 1,000-0-00001-0,1250.50")


@pytest.mark.parametrize("is_committed", [False, True])
def test_each_payment_is_in_one_file_even_after_a_retry(site, monkeypatch, is_committed):
    def cut_off(db, result):
        if is_committed:
            db.commit()
        raise ConnectionResetError

    with monkeypatch.context() as broken:
        broken.setattr(payments, "commit_step", cut_off)
        job = start_run(site)
    site.wait()
    assert job.status().reason == "waiting for the signal 'results'"
    assert [file["unanswered"] for file in overview(site)["files"]] == [12]


def test_a_run_ends_when_each_of_its_payments_has_a_result(site):
    first = start_run(site)
    results = sample(site)
    add_payment(site)
    second = start_run(site)
    assert lines(site, 2)[1:] == ["P-13,A,1,0.05"]

    upload(site, two_results())
    assert not first.status().ended
    assert counts(upload(site, results)) == (10, 0, 2)
    assert (first.status().state, second.status().state) == ("succeeded", "waiting")
    (mail,) = mails(site.standins)
    assert (mail["To"], mail.get_content().strip()) == (
        "admin.bangkok@example.com",
        "Paid: 10. Rejected: 2.",
    )


def test_a_run_without_results_in_time_undoes_itself_and_takes_late_ones(site):
    job = start_run(site)
    results = sample(site)
    site.wait(2 * DAYS)
    upload(site, two_results())  # which does not move the deadline
    assert overview(site)["pending"] == 0
    site.wait(DAYS + 60)
    assert job.status().errors[-1].type == "SignalTimeout"
    assert (overview(site)["pending"], len(settled(site))) == (10, 2)
    assert overview(site)["files"][0]["name"].startswith("withdrawn-")
    assert subjects(site.standins) == ["Bank file 1 is withdrawn"]

    assert counts(upload(site, results)) == (10, 0, 2)
    assert site.admin.post("/bank/payments").status_code == 409  # so nobody is paid twice


def test_an_operator_can_cancel_a_run_and_replay_it(site):
    job = start_run(site)
    job.cancel()
    site.drain()
    assert overview(site)["pending"] == 12
    job.replay()
    site.drain()
    assert [(f["withdrawn"], f["unanswered"]) for f in overview(site)["files"]] == [
        (False, 12),
        (True, 0),
    ]


def test_a_lost_signal_delays_a_run_but_does_not_undo_it(site, monkeypatch):
    job = start_run(site)
    monkeypatch.setattr(bank, "_signal_waiting_runs", lambda: None)
    upload(site, sample(site))
    site.wait(4 * DAYS)
    assert job.status().state == "succeeded"


def test_results_are_imported_once_as_the_uploader(site):
    start_run(site)
    dotted = two_results().replace(str(day()), f"{day():%d.%m.%Y}")
    assert counts(upload(site, dotted, date_order="dmy")) == (2, 0, 0)
    rows = list(csv.reader(io.StringIO(two_results())))
    assert counts(upload(site, workbook(Results=rows), name="ผล" * 100)) == (0, 0, 2)
    assert counts(upload(site, workbook(Results=[row[:4] for row in rows]))) == (0, 0, 2)
    assert settled(site) == [
        ("PAY-0001", "paid", str(day()), "", 1),
        ("PAY-0002", "rejected", str(day()), "ปิดบัญชี", 1),
    ]


@in_one_database
def test_an_import_that_is_cut_off_after_its_commit_keeps_its_report(site, monkeypatch):
    def cut_off(db, report):
        core.commit_step(db, report)
        raise ConnectionResetError

    run = start_run(site)
    monkeypatch.setattr(bank, "commit_step", cut_off)
    accepted = site.admin.post("/bank/results", content=sample(site))
    site.drain(retry_now=True)
    assert counts(site.finish(site.admin, accepted)["result"]) == (12, 0, 0)
    assert run.status().state == "succeeded"


def test_a_corrected_file_repairs_a_result_once_the_user_says_so(site):
    start_run(site)
    upload(site, two_results(first=30))
    corrected = two_results().replace("rejected", "paid").replace("ปิดบัญชี", "")
    problems = upload(site, corrected)["problems"]
    assert [problem["message"] for problem in problems] == [
        f'PAY-0001 is already paid on {day(30)}: if this file is right, tick "Correction"',
        f'PAY-0002 is already rejected on {day()}: if this file is right, tick "Correction"',
    ]
    assert counts(upload(site, corrected, corrects=True)) == (0, 2, 0)
    assert {row[1:4] for row in settled(site)} == {("paid", str(day()), "")}


def test_one_bad_row_keeps_the_whole_file_out(site):
    assert len(upload(site, two_results())["problems"]) == 2  # they weren't sent yet
    start_run(site)
    rows = {
        f"PAY-0003,paid,1.00,{day()}": "PAY-0003 is for 3751.50, not 1.00",
        f"PAY-0004,paid,5002,{day(-1)}": f"is before PAY-0004 was sent, on {day()}",
        f"PAY-0005,paid,6252.50,{date(2070, 1, 1)}": "more than 60 days ahead",
        f"PAY-0006,paid,7503,{day(365)}": "more than 60 days ahead",
        f"PAY-9,paid,1,{day()}": "no payment 'PAY-9' was sent",
    }
    problems = upload(site, two_results() + "\n".join(rows))["problems"]
    assert [problem["line"] for problem in problems] == [4, 5, 6, 7, 8]
    for problem, words in zip(problems, rows.values(), strict=True):
        assert words in problem["message"]
    assert settled(site) == []
    assert "no results" in upload(site, HEADER)["problems"][0]["message"]


def test_the_bank_needs_the_right_and_an_upload_has_a_limit(site):
    assert site.clerk.post("/bank/results", content=HEADER).status_code == 403
    assert site.clerk.get("/bank/files/1").status_code == 403
    assert site.admin.post("/bank/results", content=bytes((5 << 20) + 1)).status_code == 413
    assert list(core.app.jobs()) == []


def test_tables_of_the_first_release_get_their_new_columns(site):
    site.sql("ALTER TABLE hospital_payments DROP sent_on")
    site.sql("ALTER TABLE hospital_appointments DROP patient_number")
    site.sql("UPDATE hospital_payments SET status = 'sent' WHERE id < 3")
    seed.seed(site.database)
    for name, table in Base.metadata.tables.items():
        assert len(inspect(site.database).get_columns(name)) == len(table.columns)
    assert counts(upload(site, two_results())) == (2, 0, 0)

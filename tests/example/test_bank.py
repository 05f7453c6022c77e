import io
from dataclasses import replace
from datetime import date

import pytest

from hospital import bank, bank_file, core
from hospital.bank_file import Result

HEADER = "reference,status,amount,date,note\n"
CLEAN = HEADER + "PAY-0001,paid,1250.50,2027-01-15,\nPAY-0002,rejected,2501.00,2027-01-02,ปิดบัญชี\n"
RESULTS = [
    Result(0, "PAY-0001", "paid", 125050, date(2027, 1, 15), ""),
    Result(0, "PAY-0002", "rejected", 250100, date(2027, 1, 2), "ปิดบัญชี"),
]
SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "case": CLEAN.replace(HEADER, HEADER.upper()).replace("PAY", "pay").replace("paid", "Paid"),
    "title": 'Results; "January", 2027\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "total": CLEAN + "Total,,3751.50,,\n",
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
}


def read(text, order=None):
    return bank_file.read(io.BytesIO(text.encode() if isinstance(text, str) else text), order)


def read_one(amount="1.00", day="2027-01-15", order=None):
    return read(f'{HEADER}PAY-1,paid,"{amount}","{day}"', order)


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_reads_as_the_clean_one(form):
    results, problems = read(SAME[form])
    assert ([replace(result, line=0) for result in results], problems) == (RESULTS, [])


def test_spellings_of_an_amount():
    for text in [
        "1,250.50",
        "1.250,50",
        "1250,5",
        "1.25050E+03",
        "1 250,50",
        "฿1,250.50",
        "1250.500 THB",
        "๑๒๕๐.๕",
    ]:
        assert [result.satang for result in read_one(text)[0]] == [125050], text
    assert read_one("1,250,000")[0][0].satang == 125_000_000
    for text in ["12,50.00", "1250.505", "-5", "(5.00)", "1e-3", "$5", "1,250,00", "NaN"]:
        assert "is not an amount" in read_one(text)[1][0].message, text
    for text in ["1,250", "1.250"]:
        assert "ambiguous" in read_one(text)[1][0].message


def test_spellings_of_a_date():
    spellings = "15/01/2027|1/15/2027|15.1.2570|2027/1/15|20270115|15-Jan-2027|January 15th, 2027"
    for text in [*spellings.split("|"), "2027-01-15 00:00:00"]:
        assert [result.day for result in read_one(day=text)[0]] == [date(2027, 1, 15)], text
    assert "2027-01-02 or 2027-02-01" in read_one(day="01/02/2027")[1][0].message
    assert read_one(day="01/02/2027", order="dmy")[0][0].day == date(2027, 2, 1)
    assert read_one(day="01/02/2027", order="mdy")[0][0].day == date(2027, 1, 2)
    assert "day number" in read_one(day="46402")[1][0].message
    assert "four digits" in read_one(day="15/01/70")[1][0].message
    for text in ["2027-02-30", "soon", "2027-15-01", "0001-01-01"]:
        assert "is not a date" in read_one(day=text)[1][0].message, text


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "lacks these columns: reference, status, amount, date"),
        ("Title\nreference,status,date\n", 2, "lacks these columns: amount"),
        ("reference,status,amount,date,Amount\n", 1, "two columns are named 'amount'"),
        (CLEAN.encode("cp874"), 3, "CSV UTF-8"),
        (CLEAN + "PAY-3,maybe,1,2027-01-15", 4, "'maybe', not paid or rejected"),
        (CLEAN + "\nPAY-3,paid", 5, "no amount and no date"),
        (CLEAN + "PAY-3,paid,1,250.00,2027-01-15,x", 4, "more cells than columns"),
        (CLEAN + 'PAY-3,paid,1,2027-01-15,"open\nPAY-4,paid,1,2027-01-15', 4, "quotation mark"),
        (CLEAN + 'PAY-3,paid,1,2027-01-15,"a\nb"\npay-0001,paid,1,2027-01-15', 6, "also on line 2"),
    ],
    ids=range(9),
)
def test_a_problem_is_reported_with_its_line(text, line, cause):
    (problem,) = read(text)[1]
    assert problem.line == line
    assert cause in problem.message


def send_payments(site):
    return site.download(site.admin, site.admin.post("/bank/payments")).decode().splitlines()


def upload(site, text, **query):
    accepted = site.admin.post("/bank/results", content=text.encode(), params=query)
    return site.finish(site.admin, accepted)["result"]


def settled(site):
    columns = "reference, status, settled_on, note, imported_by"
    return site.sql(f"SELECT {columns} FROM hospital_payments WHERE settled_on IS NOT NULL")


def test_each_payment_is_in_one_file_even_after_a_retry(site, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(bank, "write_csv", None)
        accepted = site.admin.post("/bank/payments")
        assert site.finish(site.admin, accepted)["state"] == "scheduled"
    site.retry()
    lines = site.download(site.admin, accepted).decode().splitlines()
    assert (len(lines), lines[1]) == (13, "PAY-0001,แพทย์ตัวอย่าง ที่ 1,000-0-00001-0,1250.50")
    assert len(send_payments(site)) == 1


def test_results_are_imported_once_as_the_uploader(site):
    send_payments(site)
    dotted = CLEAN.replace("2027-01-02", "2.1.2027")
    assert upload(site, dotted, date_order="dmy") == {"imported": 2, "unchanged": 0, "problems": []}
    assert upload(site, CLEAN) == {"imported": 0, "unchanged": 2, "problems": []}
    assert settled(site) == [
        ("PAY-0001", "paid", "2027-01-15", "", 1),
        ("PAY-0002", "rejected", "2027-01-02", "ปิดบัญชี", 1),
    ]
    (problem,) = upload(site, CLEAN.replace("rejected", "paid"))["problems"]
    assert problem == {"line": 3, "message": "PAY-0002 was already rejected on 2027-01-02"}


def test_one_bad_row_keeps_the_whole_file_out(site):
    assert len(upload(site, CLEAN)["problems"]) == 2  # they weren't sent yet
    send_payments(site)
    rows = "PAY-0003,paid,1.00,2027-01-15\nPAY-0004,paid,5002,01/02/2027\nPAY-9,paid,1,2027-01-15"
    problems = upload(site, CLEAN + rows)["problems"]
    assert [problem["line"] for problem in problems] == [4, 5, 6]
    assert problems[0]["message"] == "PAY-0003 is for 3751.50, not 1.00"
    assert settled(site) == []


def test_an_upload_needs_the_right_and_has_a_limit(site):
    assert site.clerk.post("/bank/results", content=CLEAN).status_code == 403
    assert site.admin.post("/bank/results", content=bytes((5 << 20) + 1)).status_code == 413
    assert list(core.app.jobs()) == []

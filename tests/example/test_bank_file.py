"""The bank's result file, as people save and type it."""

import csv
import io
import zipfile
from dataclasses import replace
from datetime import date, datetime

import openpyxl
import pytest

from hospital import bank_file, sheets
from hospital.bank_file import Result

HEADER = "reference,status,amount,date,note\n"
CLEAN = HEADER + "PAY-0001,paid,1250.50,2027-01-15,\nPAY-0002,rejected,2501.00,2027-01-02,ปิดบัญชี\n"
RESULTS = [
    Result("", 0, "PAY-0001", "paid", 125050, date(2027, 1, 15), ""),
    Result("", 0, "PAY-0002", "rejected", 250100, date(2027, 1, 2), "ปิดบัญชี"),
]
TYPED = [
    HEADER.strip().split(","),
    ["PAY-0001", "paid", 1250.4999999999998, datetime(2027, 1, 15, 9, 30)],
    ["PAY-0002", "rejected", 2501, date(2570, 1, 2), "ปิดบัญชี"],
]


def workbook(**tables):
    book, output = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in tables.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(output)
    return output.getvalue()


def dated(first, second):
    return CLEAN.replace("2027-01-15", first).replace("2027-01-02", second)


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "case": CLEAN.replace(HEADER, HEADER.upper()).replace("PAY", "pay").replace("paid", "Paid"),
    "title": 'Results; "January, 2027\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "header on each page": CLEAN.replace("PAY-0002", HEADER + "PAY-0002"),
    "notes": CLEAN.replace("note", "notes"),
    "Thai note": CLEAN.replace("note", "หมายเหตุ"),
    "longer titles": CLEAN.replace(HEADER, "Ref. No.,Result,Amount (THB),value_date,Remarks:\n"),
    "all Thai": CLEAN.replace(HEADER, "เลขที่อ้างอิง,สถานะ,จำนวนเงิน (บาท),วันที่,หมายเหตุ\n")
    .replace("paid", "สำเร็จ")
    .replace("rejected", "ไม่สำเร็จ"),
    "day first": dated("15/01/2027", "02/01/2027"),
    "month first": dated("1/15/2027", "1/2/2027"),
    "workbook": workbook(Results=TYPED),
    "workbook of text": workbook(Results=list(csv.reader(io.StringIO(CLEAN)))),
    "workbook with margins": workbook(Results=[["Title"], [], *([None, *row] for row in TYPED)]),
    "two sheets": workbook(Paid=TYPED[:2], Rejected=TYPED[::2], Empty=[]),
}


def read(data, order=None):
    return bank_file.read(data.encode() if isinstance(data, str) else data, order)


def values(results):
    return [replace(result, sheet="", line=0) for result in results]


def read_one(amount="1.00", day="2027-01-15", order=None):
    return read(f'{HEADER}PAY-1,paid,"{amount}","{day}"', order)


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_reads_as_the_clean_one(form):
    results, problems, skipped = read(SAME[form])
    assert (values(results), problems, skipped) == (RESULTS, [], [])


def test_totals_and_footers_are_skipped_and_named():
    for row in [
        "Total,,3751.50,,",
        "TOTAL:,2,3751.50,2027-01-15,checked",
        "Grand Total (2 items),,3751.50",
        "Sub-total,paid,1250.50",
        "2,Total,3751.50",
        ",,3751.50,,",
        ",,3751.50,,Total",
        "Sum,,3751.50",
        "รวมทั้งสิ้น,2 รายการ,3751.50",
        "ยอดรวม,,3751.50",
        "Tổng cộng,,3751.50",
        ",,THB,yyyy-mm-dd,",
        "End of report",
        "Printed on,,,2027-01-16",
    ]:
        results, problems, skipped = read(CLEAN + row)
        assert (values(results), problems, [one.line for one in skipped]) == (RESULTS, [], [4]), row


def test_a_column_or_a_sheet_is_never_dropped_without_a_word():
    (skipped,) = read(CLEAN.replace("note", "Teller's words"))[2]
    assert (skipped.line, skipped.message) == (1, """unused columns: "Teller's words\"""")
    results, _, (skipped,) = read("Remarks," + CLEAN.replace("PAY", "x,PAY"))
    assert (values(results), skipped.message) == (RESULTS, "unused columns: 'Remarks'")
    results, _, (skipped,) = read(workbook(About=[["Made by the bank"]], Results=TYPED))
    assert (values(results), skipped.sheet) == (RESULTS, "About")


def test_spellings_of_an_amount():
    spellings = "1,250.50|1.250,50|1250,5|1.25050E+03|1 250,50|฿1,250.50|1250.500 THB|๑๒๕๐.๕"
    for text in spellings.split("|"):
        assert [result.satang for result in read_one(text)[0]] == [125050], text
    assert read_one("1,250,000")[0][0].satang == 125_000_000
    for text in ["12,50.00", "1250.505", "-5", "(5.00)", "1e-3", "$5", "1,250,00", "NaN"]:
        assert "is not an amount" in read_one(text)[1][0].message, text
    for text in ["1,250", "1.250"]:
        assert read_one(text)[0][0].satang == 125_000


def test_spellings_of_a_date():
    spellings = (
        "15/01/2027|1/15/2027|15.1.2570|2027/1/15|20270115|15-Jan-2027|January 15th, 2027|"
        "2027-01-15 00:00:00|2027-01-15T09:30:00+07:00|Friday, 15 January 2027|15/01/70|15JAN2027|"
        "15-Jan-27|15 มกราคม 2570|15 ม.ค. 2570|15ม.ค.70|15-ม.ค.-70|๑๕ มกราคม พ.ศ. ๒๕๗๐|15 มกรา 70|"
        "วันศุกร์ที่ 15 มกราคม พ.ศ.2570|15 ม.ค. ค.ศ. 2027|15 ม.ค. 2570 เวลา 09.30 น.|1/15/27 9:30 AM"
    )
    for text in spellings.split("|"):
        assert [result.day for result in read_one(day=text)[0]] == [date(2027, 1, 15)], text
    short = "ม.ค. ก.พ. มี.ค. เม.ย. พ.ค. มิ.ย. ก.ค. ส.ค. ก.ย. ต.ค. พ.ย. ธ.ค."
    for month, name in enumerate(short.split(), 1):
        assert read_one(day=f"3 {name} พ.ศ. 2570")[0][0].day == date(2027, month, 3)
    assert read_one(day="29/02/2571")[0][0].day == date(2028, 2, 29)
    assert "day number" in read_one(day="46402")[1][0].message
    for text in ["2027-02-30", "soon", "2027-15-01", "0001-01-01", "1/2", "9" * 5000]:
        assert "is not a date" in read_one(day=text)[1][0].message, text


def test_an_ambiguous_date_needs_the_files_other_rows_or_the_users_choice():
    (problem,) = read_one(day="01/02/2027")[1]
    assert '2027-02-01 or 2027-01-02: choose the "Order of dates"' in problem.message
    assert read_one(day="01/02/2027", order="dmy")[0][0].day == date(2027, 2, 1)
    assert read_one(day="01/02/2027", order="mdy")[0][0].day == date(2027, 1, 2)
    assert read_one(day="02/02/2027")[0][0].day == date(2027, 2, 2)

    both_orders = dated("15/01/2027", "02/01/2027") + "PAY-3,paid,1,01/16/2027"
    assert [problem.line for problem in read(both_orders)[1]] == [3]
    (problem,) = read(dated("15/01/2027", "02/01/2027"), "mdy")[1]
    assert (problem.line, "that you chose" in problem.message) == (2, True)


def zipped(name, size):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    return output.getvalue()


BAD = [
    ("", 0, "the file is empty"),
    (HEADER, 0, "no results"),
    (HEADER + "Total,,0", 0, "no results"),
    (workbook(Results=TYPED[:1]), 0, "no results"),
    ("Title\nreference,status,date\n", 2, "lacks these columns: amount"),
    (HEADER.replace("note", "Amount"), 1, "two columns are named 'amount'"),
    (CLEAN.encode("cp874"), 3, "CSV UTF-8"),
    (CLEAN + "PAY-3,maybe,1,2027-01-15", 4, "'maybe', not paid or rejected"),
    (CLEAN + "PAY-3,,1,,total refund", 4, "no status and no date"),
    (CLEAN + ",paid,1,2027-01-15", 4, "no reference"),
    (CLEAN + "\nPAY-3", 5, "no status and no amount and no date"),
    (CLEAN + "PAY-3,paid,1,250.00,2027-01-15,x", 4, "'x' is under no column title"),
    (CLEAN + 'PAY-3,paid,1,2027-01-15,"open\nPAY-4,paid,1,2027-01-15', 4, "quotation mark"),
    (CLEAN + 'PAY-3,paid,1,2027-01-15,"a\nb"\npay-0001,paid,1,2027-01-15', 6, "also on line 2"),
    (workbook(One=TYPED, Two=TYPED[:2]), 2, "also on line 2 of 'One'"),
    (workbook(One=TYPED, Two=[TYPED[0][:3], TYPED[1][:3]]), 1, "lacks these columns: date"),
    (workbook(Results=TYPED)[:-30], 0, "damaged"),
    (zipped("letter.txt", 1), 0, "not an .xlsx workbook"),
    (zipped("xl/sharedStrings.xml", sheets.MAX_UNPACKED + 1), 0, "unpacks to more than"),
    (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", 0, ".xls file, or has a password"),
    (HEADER + "x\n" * sheets.MAX_ROWS, 0, "more than 20,000 rows"),
]


@pytest.mark.parametrize(("data", "line", "cause"), BAD, ids=range(len(BAD)))
def test_a_problem_is_reported_with_its_line(data, line, cause):
    (problem,) = read(data)[1]
    assert problem.line == line
    assert cause in problem.message

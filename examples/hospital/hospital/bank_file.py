"""Reading the bank's result file, also after someone has opened and saved it in a spreadsheet."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

from hospital import sheets, spellings
from hospital.sheets import MAX_REMARKS, Remark, Row, Unreadable
from hospital.spellings import DateOrder, plain, show


def _spelled(**spellings: str) -> dict[str, str]:
    return {plain(one): name for name, others in spellings.items() for one in others.split("|")}


REQUIRED = ("reference", "status", "amount", "date")
_COLUMNS = _spelled(
    reference="reference|ref|reference no|ref no|reference number|อ้างอิง|เลขที่อ้างอิง|เลขอ้างอิง",
    status="status|result|สถานะ|ผลการโอน",
    amount="amount|จำนวนเงิน|ยอดเงิน",
    date="date|value date|payment date|วันที่|วันที่โอน|วันที่จ่าย",
    note="note|notes|remark|remarks|comment|comments|memo|reason|หมายเหตุ|เหตุผล|ghi chú",
)
_STATUSES = _spelled(
    paid="paid|success|successful|สำเร็จ|จ่ายแล้ว|โอนแล้ว|ชำระแล้ว",
    rejected="rejected|failed|ไม่สำเร็จ|ปฏิเสธ|ถูกปฏิเสธ",
)
_TOTAL = re.compile(r"\W*((grand|sub|net)\W?)?(totals?\b|sum\b|count\b|(ยอด)?รวม|tổng)")


@dataclass(frozen=True)
class Result:
    sheet: str
    line: int
    reference: str
    status: str
    satang: int
    day: date
    note: str


def read(
    data: bytes, order: DateOrder | None = None
) -> tuple[list[Result], list[Remark], list[Remark]]:
    """Give the results, the problems, and what was skipped."""
    results: dict[str, Result] = {}
    problems: list[Remark] = []
    skipped: list[Remark] = []
    try:
        rows = list(_rows(sheets.read(data, _known_columns), skipped))
    except Unreadable as error:
        return [], [error.remark], []
    if not rows:
        return [], [Remark("", 0, "the file has a header, but no results below it")], []

    # 15/01/2027 in one row settles 02/01/2027 in another, unless a third has 01/15/2027.
    readings = (spellings.readings(row["date"]) for _, _, row in rows)
    shown = {each for days in readings if len(days) == 1 for each in days if each}
    order = order or (shown.pop() if len(shown) == 1 else None)
    for sheet, line, row in rows:
        try:
            result = _result(sheet, line, row, order)
            if (first := results.setdefault(result.reference, result)) is not result:
                place = f"line {first.line}" + f" of {show(first.sheet)}" * (first.sheet != sheet)
                raise ValueError(f"{show(result.reference)} is also on {place}")
        except ValueError as error:
            problems.append(Remark(sheet, line, str(error)))
        if len(problems) == MAX_REMARKS:
            break
    return list(results.values()), problems, skipped


def _words(title: str) -> str:
    """Such as "ref no" for "Ref. No.", and "amount" for "Amount (THB)"."""
    return " ".join(re.sub(r"""\(.*?\)|[_.:*#"]|\bthb\b""", " ", plain(title)).split())


def _known_columns(cells: list[str]) -> int:
    names = {_COLUMNS.get(_words(cell)) for cell in cells[: sheets.MAX_COLUMNS] if cell}
    return len(names.intersection(REQUIRED))


def _rows(
    tables: dict[str, list[Row]], skipped: list[Remark]
) -> Iterator[tuple[str, int, dict[str, str]]]:
    """The rows that should hold a result, with their cells by column."""
    headers = {
        sheet: max(rows[: sheets.HEADER_WITHIN], key=lambda row: _known_columns(row[1]))
        for sheet, rows in tables.items()
    }
    if not headers:
        raise Unreadable("the file is empty")
    # A sheet with half of the columns is meant to hold results, so its header must be whole.
    enough = min(2, max(_known_columns(titles) for _, titles in headers.values()))
    for sheet, (start, titles) in headers.items():
        if _known_columns(titles) < enough:
            skipped.append(Remark(sheet, 0, "this sheet has no header of results"))
            continue
        columns = _header(titles, start, sheet)
        if unknown := [show(t) for t, name in zip(titles, columns, strict=True) if t and not name]:
            skipped.append(Remark(sheet, start, f"unused columns: {', '.join(unknown[:10])}"))
        for line, cells in tables[sheet]:
            if line <= start or cells == titles:
                continue
            row = dict.fromkeys(("note", *REQUIRED), "") | dict(zip(columns, cells, strict=False))
            if not _is_result(row, cells):
                skipped.append(Remark(sheet, line, f"{show(' '.join(cells).strip())} is no result"))
                continue
            # A value under no title may be half of one that has the separator in it.
            stray = (cell for at, cell in enumerate(cells) if not any(titles[at : at + 1]))
            yield sheet, line, row | {"stray": next(filter(None, stray), "")}


def _header(titles: list[str], line: int, sheet: str) -> list[str]:
    """Each title's column. Of two titles for one, the earlier in _COLUMNS counts."""
    words = [_words(title) for title in titles[: sheets.MAX_COLUMNS]]
    columns = [""] * len(titles)
    for title, name in _COLUMNS.items():
        if title in words and name not in columns:
            if words.count(title) > 1:
                raise Unreadable(f"two columns are named {title!r}", line, sheet)
            columns[words.index(title)] = name
    if missing := [name for name in REQUIRED if name not in columns]:
        raise Unreadable(f"the header lacks these columns: {', '.join(missing)}", line, sheet)
    return columns


def _is_result(row: dict[str, str], cells: list[str]) -> bool:
    """False for a total, a row of units or a footer. A result with a mistake in it is a result."""
    reference = plain(row["reference"])
    if _status(row["status"]):
        return not _TOTAL.match(reference)
    if any(_TOTAL.match(plain(cell)) for cell in cells if cell and cell != row["note"]):
        return False
    is_dated_amount = row["amount"] and spellings.readings(row["date"])
    return bool(re.fullmatch(r"[a-z]\S*\d", reference) or is_dated_amount)


def _status(text: str) -> str | None:
    return _STATUSES.get(plain(text).rstrip("."))


def _result(sheet: str, line: int, row: dict[str, str], order: DateOrder | None) -> Result:
    if row["stray"]:
        advice = "add a title, or quote the value that has the separator in it"
        raise ValueError(f"{show(row['stray'])} is under no column title: {advice}")
    if empty := [column for column in REQUIRED if not row[column]]:
        raise ValueError(f"the row has no {' and no '.join(empty)}")
    reference = plain(row["reference"]).upper()
    if not reference.isprintable() or len(reference) > 32:
        raise ValueError(f"{show(row['reference'])} is not a reference")
    if not (status := _status(row["status"])):
        raise ValueError(f"the status is {show(row['status'])}, not paid or rejected")
    note = unicodedata.normalize("NFC", " ".join(row["note"].split()))
    if len(note) > 200:
        raise ValueError("the note has more than 200 characters")
    if "\0" in note:
        raise ValueError("the note has a NUL character")
    amount, day = spellings.satang(row["amount"]), spellings.day(row["date"], order)
    return Result(sheet, line, reference, status, amount, day, note)

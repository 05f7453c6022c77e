"""Reading the bank's result file, also after someone has opened and saved it in a spreadsheet."""

import calendar
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import IO, Literal

DateOrder = Literal["dmy", "mdy"]

COLUMNS = ("reference", "status", "amount", "date")  # and "note", if there is one
MAX_PROBLEMS = 100
_HEADER_WITHIN = 50  # lines
_TOTALS = {"total", "total:", "totals", "grand total", "รวม"}
_MONTHS = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
} | {"sept": 9}


@dataclass(frozen=True)
class Result:
    line: int
    reference: str
    status: str
    satang: int
    day: date
    note: str


@dataclass(frozen=True, order=True)
class Problem:
    line: int
    message: str


class _Unreadable(Exception):
    """With a line and a message: the rest of the file can't be trusted."""


def read(stream: IO[bytes], order: DateOrder | None = None) -> tuple[list[Result], list[Problem]]:
    results: dict[str, Result] = {}
    problems: list[Problem] = []
    try:
        for line, header, cells in _rows(_lines(stream)):
            try:
                result = _result(line, header, cells, order)
                if (first := results.setdefault(result.reference, result)) is not result:
                    raise ValueError(f"{_show(result.reference)} is also on line {first.line}")
            except ValueError as error:
                problems.append(Problem(line, str(error)))
            if len(problems) == MAX_PROBLEMS:
                break
    except _Unreadable as error:
        problems.append(Problem(*error.args))
    return list(results.values()), problems


def _lines(stream: IO[bytes]) -> list[str]:
    try:
        return list(io.StringIO(stream.read().decode("utf-8-sig"), newline=""))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _Unreadable(line, 'this is not UTF-8 text: save the file as "CSV UTF-8"') from None


def _rows(lines: list[str]) -> Iterator[tuple[int, list[str], list[str]]]:
    start, delimiter, header = _header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            names = _names(cells)
            is_total = sum(map(bool, cells)) <= 2 and _TOTALS.intersection(names)
            if any(cells) and names != header and not is_total:
                yield line, header, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _Unreadable(line, f"a quotation mark is out of place ({error})") from None


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header is the line that names the columns, and it shows the separator."""
    best: tuple[int, list[str]] = (1, list(COLUMNS))
    for number, text in enumerate(lines[:_HEADER_WITHIN], 1):
        for delimiter in ",;\t|":
            names = _names(text.split(delimiter))
            if missing := [column for column in COLUMNS if column not in names]:
                best = min(best, (number, missing), key=lambda found: len(found[1]))
            elif twice := [column for column in (*COLUMNS, "note") if names.count(column) > 1]:
                raise _Unreadable(number, f"two columns are named {twice[0]!r}")
            else:
                return number, delimiter, names
    raise _Unreadable(best[0], f"the header lacks these columns: {', '.join(best[1])}")


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').strip().lower() for cell in cells]


def _result(line: int, header: list[str], cells: list[str], order: DateOrder | None) -> Result:
    if any(cells[len(header) :]):
        raise ValueError("there are more cells than columns: quote a value that has the separator")
    row = dict(zip(header, cells, strict=False))
    row |= {column: unicodedata.normalize("NFKC", row.get(column, "")) for column in COLUMNS}
    if empty := [column for column in COLUMNS if not row[column]]:
        raise ValueError(f"the row has no {' and no '.join(empty)}")
    if not row["reference"].isprintable() or len(row["reference"]) > 32:
        raise ValueError(f"{_show(row['reference'])} is not a reference")
    if (status := row["status"].lower()) not in ("paid", "rejected"):
        raise ValueError(f"the status is {_show(row['status'])}, not paid or rejected")
    note = " ".join(row.get("note", "").split())
    if len(note) > 200:
        raise ValueError("the note has more than 200 characters")
    if "\0" in note:
        raise ValueError("the note has a NUL character")
    amount, day = _satang(row["amount"]), _day(row["date"], order)
    return Result(line, row["reference"].upper(), status, amount, day, note)


def _satang(text: str) -> int:
    number = re.sub(r"฿|THB|บาท", "", text, flags=re.IGNORECASE).strip()
    number = re.sub(r"[\s'\u2019]", " ", number)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
        raise ValueError(f"the amount {_show(text)} is ambiguous: write it with two decimals")
    if re.fullmatch(r"\d(\.\d{1,15})?[eE]\+?\d\d?", number):  # a spreadsheet's 1.2505E+03
        number = f"{Decimal(number):.20f}"
    # Digits, perhaps in groups of three, then perhaps another mark and the decimals.
    match = re.fullmatch(
        r"\+?(\d{1,12}|[1-9]\d{0,2}([., ])\d{3}(?:\2\d{3}){0,2})(?:(?!\2)[.,](\d\d?)0*)?", number
    )
    if not match:
        raise ValueError(f"{_show(text)} is not an amount in baht, such as 1250.50")
    return int(re.sub(r"\D", "", match[1])) * 100 + int((match[3] or "").ljust(2, "0"))


def _day(text: str, order: DateOrder | None) -> date:
    plain = re.sub(r"[t\s]\d\d?:\d\d(:[\d.]+)?\s?([ap]m)?$", "", text.lower()[:40])
    plain = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", plain)
    parts = re.split(r"[-/.,\s]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", plain))
    readings = []
    if len(parts) == 3:
        a, b, c = parts
        if len(a) == 4 and a.isdecimal():
            readings = [(a, b, c)]
        elif len(c) == 4:
            named = a in _MONTHS or b in _MONTHS
            both = {"dmy": (c, b, a), "mdy": (c, a, b)}
            readings = [both[order]] if order and not named else list(both.values())
        else:  # 69 could be 2069, or 2569 of the Buddhist era
            raise ValueError(f"the date {_show(text)} is ambiguous: write the year in four digits")
    days = sorted({day for reading in readings if (day := _date(*reading))})
    if len(days) > 1:
        raise ValueError(
            f"the date {_show(text)} could be {days[0]} or {days[1]}: "
            "put the year first, or upload with date_order=dmy or date_order=mdy"
        )
    if re.fullmatch(r"\d{5}", text):
        raise ValueError(f"the date {text} is a spreadsheet's day number: format it as a date")
    if not days:
        raise ValueError(f"{_show(text)} is not a date, such as 2026-01-31")
    return days[0]


def _date(year: str, month: str, day: str) -> date | None:
    try:
        common = int(year) - 543 if int(year) > 2400 else int(year)  # Thai Excel's Buddhist era
        found = date(common, _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return found if 2000 <= found.year < 2100 else None


def _show(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}…")

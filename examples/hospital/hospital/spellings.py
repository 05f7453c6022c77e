"""Amounts and dates as people write them. Each error says how to write the value instead."""

import calendar
import re
import unicodedata
from datetime import date
from decimal import Decimal
from typing import Literal

DateOrder = Literal["dmy", "mdy"]

_THAI_MONTHS = (
    "มกราคม กุมภาพันธ์ มีนาคม เมษายน พฤษภาคม มิถุนายน กรกฎาคม สิงหาคม กันยายน ตุลาคม พฤศจิกายน ธันวาคม",
    "มค กพ มีค เมย พค มิย กค สค กย ตค พย ธค",  # written with points, as ม.ค.
    "มกรา กุมภา มีนา เมษา พฤษภา มิถุนา กรกฎา สิงหา กันยา ตุลา พฤศจิกา ธันวา",
)
_MONTHS = {
    name.lower(): number
    for names in (calendar.month_name[1:], calendar.month_abbr[1:], *map(str.split, _THAI_MONTHS))
    for number, name in enumerate(names, 1)
} | {"sept": 9}
_TIME = r"(t|,?\s+)(เวลา )?\d\d?(:\d\d(:[\d.]+)?\s?([ap]m|น\.?|z|[+-][\d:]+)?|\.\d\d\s?น\.?)$"
_FILLER = r"(?<=\d)(st|nd|rd|th)\b|\bof\b|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|วัน\D*?ที่|[พค]\.?ศ\.?"


def show(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}…")


def plain(text: str) -> str:
    """Without differences of case, spacing and width."""
    return " ".join(unicodedata.normalize("NFKC", text[:200]).lower().split())


def satang(text: str) -> int:
    """A baht has two decimals, so 1,250 and 1.250 are thousands. Check it against what you sent."""
    number = re.sub(r"฿|thb|baht|บาท|\.-$", "", plain(text)).strip()
    number = re.sub(r"['\u2019]", " ", number)
    if re.fullmatch(r"\d(\.\d{1,15})?e\+?\d\d?", number):  # a spreadsheet's 1.2505E+03
        number = f"{Decimal(number):.20f}"
    # Digits, perhaps in groups of three, then perhaps another mark and the decimals.
    match = re.fullmatch(
        r"\+?([1-9]\d{0,2}([., ])\d{3}(?:\2\d{3}){0,2}|\d{1,12})(?:(?!\2)[.,](\d\d?)0*)?", number
    )
    if not match:
        raise ValueError(f"{show(text)} is not an amount in baht, such as 1250.50")
    return int(re.sub(r"\D", "", match[1])) * 100 + int((match[3] or "").ljust(2, "0"))


def common_era(year: int) -> int:
    """Thailand counts years in the Buddhist era, in which 2026 is 2569."""
    return year - 543 if year > 2400 else year


def readings(text: str) -> dict[DateOrder | None, date]:
    """The days that a text can mean, by the order that each needs. None needs no order."""
    rest = re.sub(_FILLER, " ", re.sub(_TIME, "", plain(text))).replace(".", " ")
    rest = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", rest)
    parts = [part.replace(" ", "") for part in re.findall(r"\d+|[^\d\s,/-][^\d,/-]*", rest)]
    if len(parts) != 3:
        return {}
    a, b, c = parts
    found: dict[DateOrder | None, date | None]
    if len(a) == 4 and a.isdecimal():
        found = {None: _date(a, b, c)}
    elif a in _MONTHS or b in _MONTHS or a == b:
        found = {None: _date(c, b, a) or _date(c, a, b)}
    else:
        found = {"dmy": _date(c, b, a), "mdy": _date(c, a, b)}
    return {order: day for order, day in found.items() if day}


def day(text: str, order: DateOrder | None) -> date:
    days = readings(text)
    if order in days:
        return days[order]
    if order and days and None not in days:
        raise ValueError(f'the date {show(text)} does not fit the "Order of dates" that you chose')
    if len(days) == 1:
        return days.popitem()[1]
    if days:
        raise ValueError(
            f"the date {show(text)} could be {days['dmy']} or {days['mdy']}: "
            'choose the "Order of dates", and import the file again'
        )
    if re.fullmatch(r"\d{5,6}", text):
        raise ValueError(f"the date {text} is a spreadsheet's day number: format it as a date")
    raise ValueError(f"{show(text)} is not a date, such as 2026-01-31")


def _date(year: str, month: str, day: str) -> date | None:
    try:
        number = int(year)
        if len(year) == 2:  # 26 is 2026, and so is 69, for 2569
            number += 2000 if number < 60 else 2500
        found = date(common_era(number), _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return found if found.year >= 1900 else None

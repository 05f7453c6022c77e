"""Turning a cron expression, as people write it, into the six fields that cronsim reads."""

import re
from datetime import datetime
from typing import NamedTuple

MAX_LENGTH = 1000

MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
# By cronsim's name for each field: its highest value, and what it takes.
LIMITS = {
    "second": (59, "0-59"),
    "minute": (59, "0-59"),
    "hour": (23, "0-23"),
    "day-of-month": (31, "1-31, L or LW"),
    "month": (12, "1-12 or JAN-DEC"),
    "day-of-week": (7, "0-7 or SUN-SAT (0 and 7 are Sunday), 5L or 5#3"),
}
_FULL_NAME = re.compile(
    r"\b(JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY|AUGUST|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER"
    r"|(?:SUN|MON|TUES|WEDNES|THURS|FRI|SATUR)DAY)\b"
)
_ENDS_ON_SUNDAY = re.compile(r"\b([1-7]|MON|TUE|WED|THU|FRI|SAT)-(?:SUN|0)\b")


class ExpressionError(Exception):
    """What is wrong with an expression."""


class CronFields(NamedTuple):
    second: str
    minute: str
    hour: str
    day: str
    month: str
    weekday: str

    @property
    def text(self) -> str:
        return " ".join(self)

    @property
    def fixed_time(self) -> bool:
        """Whether it names a time of day, by Debian's rule. Daylight saving never skips those."""
        return not self.minute.startswith("*") and not self.hour.startswith("*")


def split(expression: str) -> list[str]:
    """The fields as written: five or six."""
    if len(expression) > MAX_LENGTH:
        raise ExpressionError(f"it is longer than {MAX_LENGTH:,} characters")
    text = " ".join(expression.split())
    if text.startswith("@"):
        if text.lower() not in MACROS:
            raise ExpressionError(f"the macros are {', '.join(MACROS)}")
        text = MACROS[text.lower()]
    parts = re.sub(" ?, ?", ",", text).upper().split()
    if len(parts) not in (5, 6):
        raise ExpressionError(
            f"it has {len(parts)} field{'' if len(parts) == 1 else 's'}; write five "
            "(minute hour day-of-month month day-of-week), or six with the second first"
        )
    return parts


def parse(parts: list[str]) -> CronFields:
    from cronsim import CronSim, CronSimError

    written = dict(zip(LIMITS, ["0", *parts][-6:], strict=True))
    fields = CronFields(*(_normalize(name, text) for name, text in written.items()))
    try:
        CronSim(fields.text, datetime.min)
    except CronSimError as error:
        name = str(error).removeprefix("Bad ")
        hint = " (with six fields the second comes first)" if len(parts) == 6 else ""
        raise ExpressionError(
            f"the {name} field {written[name]!r} {_explain_error(name, fields)}{hint}"
        ) from None
    return fields


def _normalize(name: str, text: str) -> str:
    if text == "?" and name.startswith("day"):
        return "*"
    if "/" in text:
        highest = LIMITS[name][0]
        for step in re.findall("/([0-9]+)", text):
            if not 1 <= int(step) <= highest:
                raise ExpressionError(
                    f"the {name} field {text!r} has a step outside 1-{highest}; "
                    "for a longer interval use the next field, or a schedule's every="
                )
    if name in ("month", "day-of-week") and text != "*":
        text = _FULL_NAME.sub(lambda match: match[0][:3], text)
        if name == "day-of-week":
            text = _ENDS_ON_SUNDAY.sub(r"\1-7", text)
    return text


def _explain_error(name: str, fields: CronFields) -> str:
    text = fields[list(LIMITS).index(name)]
    if name == "day-of-month" and _is_valid(fields._replace(month="*")):
        return f"is a day that month {fields.month} never has"
    ranges = re.findall(r"(\w+)-(\w+)", text)
    as_lists = re.sub(r"(\w+)-(\w+)", r"\1,\2", text)
    if ranges and _is_valid(CronFields(*(as_lists if it == name else "*" for it in LIMITS))):
        return "has a range that runs backwards; split it in two, as in 22-23,0-2"
    return f"is not valid; it takes {LIMITS[name][1]}"


def _is_valid(fields: CronFields) -> bool:
    from cronsim import CronSim, CronSimError

    try:
        CronSim(fields.text, datetime.min)
    except CronSimError:
        return False
    return True

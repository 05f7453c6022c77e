"""Turning a cron expression in the plain syntax into the six fields that cronsim reads."""

import re
from datetime import datetime
from typing import NamedTuple

MAX_LENGTH = 1000
DAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]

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
    "day-of-month": (31, "1-31, L, LW, L-3 or 15W"),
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
    """Return the fields as they are written, in capitals."""
    if expression.startswith("@"):
        if expression.lower() not in MACROS:
            raise ExpressionError(f"the macros are {', '.join(MACROS)}")
        expression = MACROS[expression.lower()]
    return re.sub(" ?, ?", ",", expression).upper().split()


def parse(parts: list[str]) -> CronFields:
    from cronsim import CronSim, CronSimError

    written = dict(zip(LIMITS, ["0", *parts][-6:], strict=True))
    fields = CronFields(*(_normalize(name, text) for name, text in written.items()))
    try:
        CronSim(fields.text, datetime.min)
    except CronSimError as error:
        name = str(error).removeprefix("Bad ")
        advice = " (with six fields the second comes first)" if len(parts) == 6 else ""
        raise ExpressionError(
            f"the {name} field {written[name]!r} {_explain_error(name, fields)}{advice}"
        ) from None
    return fields


def _normalize(name: str, text: str) -> str:
    for step in map(int, re.findall("/([0-9]+)", text)):
        if not 1 <= step <= LIMITS[name][0]:  # `dialects.py` rewrites a large step that is valid
            raise ExpressionError(f"the {name} field {text!r} has a step of {step}")
    return "*" if text == "?" else short_names(name, text)


def short_names(name: str, text: str) -> str:
    """Shorten the names of days and months. A range that ends on Sunday gets 7 as its end."""
    if name in ("month", "day-of-week"):
        text = _FULL_NAME.sub(lambda match: match[0][:3], text)
    return _ENDS_ON_SUNDAY.sub(r"\1-7", text) if name == "day-of-week" else text


def _explain_error(name: str, fields: CronFields) -> str:
    if name == "day-of-month" and _is_valid(fields._replace(month="*")):
        return f"is a day that month {fields.month} never has"
    return f"is not valid; it takes {LIMITS[name][1]}"


def _is_valid(fields: CronFields) -> bool:
    from cronsim import CronSim, CronSimError

    try:
        CronSim(fields.text, datetime.min)
    except CronSimError:
        return False
    return True

"""Reading the cron lines of other schedulers.

A form that has one meaning is rewritten in the plain syntax of `fields.py`, which every release
of tarry reads. A form whose meaning depends on the scheduler gets a warning or is refused.
"""

import re
from typing import NamedTuple

from tarry._cron import fields
from tarry._cron.date_filter import SPECIAL_DAY, DateFilter
from tarry._cron.fields import DAYS, MONTHS, ExpressionError

_ZONE_PREFIX = re.compile(r"(?:CRON_)?TZ=(\S+) (.*)", re.IGNORECASE)
_AWS_WRAPPER = re.compile(r"cron ?\((.*)\)", re.IGNORECASE)
_MACROS = {"@every_minute": "* * * * *", "@minutely": "* * * * *", "@every_second": "* * * * * *"}
_REFUSED = {
    r"@every ": "@every is an interval of Go's cron and Kubernetes; use a schedule's every=",
    r"rate ?\(": "rate(...) is an interval of AWS; use a schedule's every=",
    r"at ?\(": "at(...) is a single run in AWS; enqueue the task with using(at=...)",
    r"@reboot": "@reboot of Vixie cron is not a time; use @app.on_start",
    r"(.*[ ,])?H\b": "Jenkins's H picks a value from the job's name; write a number, and "
    "give the schedule spread=",
    r".*~": "OpenBSD's ~ picks a value at random; write a number, and give the schedule spread=",
}
_LONG_NAME = re.compile(r"\b(TUES|WEDS|THURS?|SEPT)\b")
_WEEKDAY_NUMBER = re.compile(r"(?<![#/0-9])[0-9]+")  # not a step, and not the 3 of 6#3
_TERM = re.compile(r"(\*|\w+)(?:-(\w+))?(?:/([0-9]+))?", re.ASCII)
# By field: its lowest value, the number of its values, and the period after which it repeats.
_CYCLES = {
    "second": (0, 60, "minute"),
    "minute": (0, 60, "hour"),
    "hour": (0, 24, "day"),
    "day-of-month": (1, 31, "month"),
    "month": (1, 12, "year"),
    "day-of-week": (0, 7, "week"),
}


class Translation(NamedTuple):
    parts: list[str]  # five or six fields in the plain syntax
    dates: DateFilter
    zone: str | None
    warnings: list[str]
    rewritten: bool  # False if the line was in the plain syntax already


def translate(expression: str) -> Translation:
    if len(expression) > fields.MAX_LENGTH:
        raise ExpressionError(f"it is longer than {fields.MAX_LENGTH:,} characters")
    text, zone = expression, None
    if match := _ZONE_PREFIX.fullmatch(text):
        zone, text = match[1], match[2]
    for pattern, reason in _REFUSED.items():
        if re.match(pattern, text, re.IGNORECASE):
            raise ExpressionError(reason)
    aws = _AWS_WRAPPER.fullmatch(text)
    text = aws[1].strip() if aws else _MACROS.get(text.lower(), text)
    written = fields.split(text)
    warnings: list[str] = []
    parts, year = _from_aws(written) if aws else _from_fields(written, warnings)

    day, special_day = parts[-3], None
    if SPECIAL_DAY.fullmatch(day):
        if parts[-1] not in ("*", "?"):
            raise ExpressionError(f"with the day {day!r}, the day-of-week field must be ? or *")
        parts[-3], special_day = "*", day
    both_days = not {"*", "?"} & {parts[-3], parts[-1]}
    names = list(_CYCLES)[-len(parts) :]
    parts = [_plain(n, part, both_days, warnings) for n, part in zip(names, parts, strict=True)]
    rewritten = text != expression or parts != written
    return Translation(parts, DateFilter.parse(year, special_day), zone, warnings, rewritten)


def _from_aws(written: list[str]) -> tuple[list[str], str]:
    if len(written) != 6:
        raise ExpressionError(
            "AWS's cron(...) has six fields: minute hour day-of-month month day-of-week year"
        )
    if (weekday := _names_from_sunday_1(written[4])) is None:
        raise ExpressionError(f"the day-of-week field {written[4]!r} takes 1-7 or SUN-SAT in AWS")
    return [*written[:4], weekday], written[5]


def _from_fields(written: list[str], warnings: list[str]) -> tuple[list[str], str]:
    if len(written) not in (5, 6, 7):
        raise ExpressionError(
            f"it has {len(written)} field{'' if len(written) == 1 else 's'}; write five "
            "(minute hour day-of-month month day-of-week), six with the second first, "
            "or seven with the year last"
        )
    if len(written) == 5:
        return list(written), "*"
    ends_with_year = re.match("[12][0-9]{3}", written[5])
    if len(written) == 6 and (ends_with_year or "?" in (written[2], written[4])):
        raise ExpressionError(
            "this looks like a line of AWS, whose six fields end with the year. Here six "
            f"fields start with the second. If it is, write 'cron({' '.join(written)})'"
        )
    weekday = written[5]
    # Quartz needs a ? in one of the day fields. Spring allows it, and counts as cron does.
    may_be_quartz = len(written) == 7 or written[3] == "?"
    if may_be_quartz and (names := _names_from_sunday_1(weekday)) not in (None, weekday):
        meaning = f"in Quartz 1 is Sunday, so the day-of-week field {weekday!r} is {names} there"
        if len(written) == 7:
            raise ExpressionError(f"{meaning}, but in cron 1 is Monday. Write the days by name")
        warnings.append(
            f"Here 1 is Monday, as in cron and Spring. But {meaning}. Write the days by name."
        )
    return written[:6], written[6] if len(written) == 7 else "*"


def _names_from_sunday_1(weekday: str) -> str | None:
    """Replace the numbers of Quartz and AWS by names. None if one is not from 1 to 7."""
    if not all(1 <= int(number) <= 7 for number in _WEEKDAY_NUMBER.findall(weekday)):
        return None
    named = _WEEKDAY_NUMBER.sub(lambda match: DAYS[int(match[0]) - 1], weekday)
    # Their week ends on Saturday, so an open range does not reach Sunday again.
    return named if named == weekday else re.sub(r"(^|,)([A-Z]{3})/", r"\1\2-SAT/", named)


def _plain(name: str, text: str, both_days: bool, warnings: list[str]) -> str:
    if text == "?":
        return text if name.startswith("day") else "*"
    if name == "day-of-week":
        text = "SAT" if text == "L" else text
        text = re.sub(rf"\b({'|'.join(DAYS)})L\b", lambda m: f"{DAYS.index(m[1])}L", text)
    text = _LONG_NAME.sub(lambda match: match[0][:3], text)
    terms = ["*" + term if term.startswith("/") else term for term in text.split(",")]
    return ",".join(_plain_term(name, term, both_days, warnings) for term in terms)


def _plain_term(name: str, term: str, both_days: bool, warnings: list[str]) -> str:
    """Rewrite a step that is too large, and a range that passes the end of its field."""
    match = _TERM.fullmatch(fields.short_names(name, term))
    if match is None:
        return term
    lowest, size, period = _CYCLES[name]
    first = lowest if match[1] == "*" and not match[2] else _number(name, match[1])
    last, step = _number(name, match[2]) if match[2] else first, int(match[3] or 1)
    if first is None or last is None or step == 0:
        return term  # `fields.parse` says what is wrong
    if step > fields.LIMITS[name][0]:
        if step > size:
            warnings.append(
                f"The step of {term} is larger than the {name} field, so it matches once each "
                f"{period}. For a longer interval, use a schedule's every=."
            )
        # A day field that starts with * must match together with the other one.
        keeps_star = both_days and match[1] == "*" and name.startswith("day")
        return f"*/{size}" if keeps_star else str(first)
    if last < first:
        values = range(first, last + size + 1, step)
        return ",".join(str((value - lowest) % size + lowest) for value in values)
    return term


def _number(name: str, text: str) -> int | None:
    lowest, names = _CYCLES[name][0], {"month": MONTHS, "day-of-week": DAYS}.get(name, [])
    if text in names:
        return names.index(text) + lowest
    return int(text) if text.isdigit() and lowest <= int(text) <= fields.LIMITS[name][0] else None

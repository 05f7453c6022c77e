"""Reading the start or the end of a period, as an operator types it."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Literal

from tarry._errors import InvalidArgument

_AGO = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(S|M|MIN|H|D|W)(?: AGO)?")
_UNITS = {"S": 1, "M": 60, "MIN": 60, "H": 3600, "D": 86400, "W": 7 * 86400}
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)")
_ONE_DIGIT_HOUR = re.compile(r"(?<=^.{10}[T ])(?=\d:)")
_OFFSET_WITHOUT_PLUS = re.compile(r"(?<=T)([\d:.]+) (?=\d\d:?\d\d$)")  # a URL reads + as a space


def parse(
    text: str, what: Literal["since", "until"], zone: tzinfo | Literal["local"] | None
) -> datetime:
    """A date alone stands for the whole day. Without a `zone`, the text must have an offset."""
    given = " ".join(text.upper().split()).replace(" UTC", "Z")
    try:
        if ago := _AGO.fullmatch(given):
            return datetime.now(UTC) - timedelta(seconds=float(ago[1]) * _UNITS[ago[2]])
        given = _YEAR_FIRST.sub(lambda m: f"{m[1]}-{m[2]:0>2}-{m[3]:0>2}", given, 1)
        given = _OFFSET_WITHOUT_PLUS.sub(r"\1+", _ONE_DIGIT_HOUR.sub("0", given))
        if len(given) > 10:
            at = datetime.fromisoformat(given)
        else:
            at = datetime.combine(date.fromisoformat(given) + timedelta(what == "until"), time())
        if at.tzinfo or zone:
            at = at if at.tzinfo else at.replace(tzinfo=zone if isinstance(zone, tzinfo) else None)
            return at.astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"{what} must have the year first, as in 2027-01-31 or 2027-01-31T15:30+07:00, or be "
            f"a time ago, such as 2h. It is {text[:80]!r}"
        ) from None
    raise InvalidArgument(f"{what} needs an offset such as Z or +07:00, or else a zone in tz")

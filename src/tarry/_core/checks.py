"""Checking the durations, times, counts and names that users pass."""

import math
import re
from datetime import UTC, datetime, timedelta

from tarry._errors import InvalidArgument, TooLarge
from tarry._stores.contract import MAX_NAME_BYTES

Duration = float | timedelta

MAX_SECONDS = 100 * 365 * 86400.0  # keeps every due time within what stores and datetime hold
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def seconds(value: Duration, what: str, *, zero: bool = True) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise InvalidArgument(f"{what} must be seconds or a timedelta, got {value!r}")
    if not 0 <= number <= MAX_SECONDS or (number == 0 and not zero):
        lowest = "from 0 to" if zero else "above 0 and at most"
        raise InvalidArgument(f"{what} must be {lowest} 100 years, got {value!r}")
    return float(number)


def instant(value: datetime, what: str) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidArgument(f"{what} must be a datetime with a time zone, got {value!r}")
    if value.year > 9000:
        raise InvalidArgument(f"{what} must be before the year 9000, got {value!r}")
    return value.timestamp()


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def whole(value: int, what: str, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InvalidArgument(f"{what} must be a whole number {bounds}, got {value!r}")
    return value


def name(value: str, what: str) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidArgument(f"{what} must be non-empty text, got {value!r}")
    if len(value) > MAX_NAME_BYTES or len(value.encode(errors="replace")) > MAX_NAME_BYTES:
        raise TooLarge(f"{what} is over {MAX_NAME_BYTES} bytes")
    if _UNPRINTABLE.search(value):
        raise InvalidArgument(f"{what} must not hold control characters, got {value!r}")
    return str.__str__(value)  # the text of a str enum, too


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, so that the text cannot forge a log line or move a cursor."""
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)

"""A cron expression in a time zone.

cronsim finds matching wall-clock times. Turning those into instants is done here, so that five
and six fields follow the same daylight-saving rules and each tick is later than the last.
"""

import functools
import math
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo, available_timezones

from tarry._cron import fields
from tarry._cron.date_filter import DateFilter
from tarry._cron.dialects import translate
from tarry._cron.expression_warnings import expression_warnings
from tarry._errors import InvalidArgument, TarryError

_EPOCH = datetime(1970, 1, 1)
_SECOND = timedelta(seconds=1)
# The rarest real schedule, 29 February on a given weekday, can have a gap of 40 years.
_HORIZON = 50 * 366 * 86400
# The next tick of an expression whose years have passed. A stored time must be finite.
NEVER = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp())


class InvalidCron(TarryError, ValueError):
    """A cron expression or its time zone is not valid. The message names the wrong field."""


class Cron:
    """A cron expression in a time zone. Daylight saving follows the rules of Debian's cron.

    Args:
        expression: Five fields (minute, hour, day of month, month, day of week), six fields
            with the second first, seven with the year last, or a macro such as "@daily".
            AWS's "cron(...)" and a "CRON_TZ=..." prefix also work.
        tz: A time zone name such as "Asia/Bangkok", or a `ZoneInfo`.

    Raises:
        InvalidCron: The expression or the zone is not valid, or no date ever matches.

    Example:
        cron = tarry.Cron("30 3 * * *", tz="Asia/Bangkok")
        cron.next(datetime.now(UTC))
    """

    __slots__ = ("_dates", "_expression", "_fields", "_translation", "_tz")

    def __init__(self, expression: str, tz: str | ZoneInfo = "UTC") -> None:
        if not isinstance(expression, str):
            raise InvalidCron(f"a cron expression is a str like '30 3 * * *', got {expression!r}")
        self._expression = " ".join(expression.split())
        self._tz = _zone(tz)
        try:
            self._translation = translation = translate(self._expression)
            self._fields = parsed = fields.parse(translation.parts)
        except fields.ExpressionError as error:
            raise self._invalid(str(error)) from None
        self._dates = translation.dates
        if translation.zone:
            given, self._tz = str(self._tz), _zone(translation.zone)
            if given not in ("UTC", str(self._tz)):
                raise self._invalid(f"it names its own time zone, but tz is {given!r}")
        # Only these forms can match no date. This raises then.
        part_of_month = parsed.day != "*" or {"#", "L"} & set(parsed.weekday)
        if (parsed.weekday != "*" and part_of_month) or self._dates.day is not None:
            self._next(_seconds(datetime.now(UTC), "now"))

    @property
    def expression(self) -> str:
        """The expression as it was written, with single spaces between the fields."""
        return self._expression

    @property
    def tz(self) -> ZoneInfo:
        """The time zone in which the fields are read."""
        return self._tz

    @property
    def warnings(self) -> list[str]:
        """One warning for each common mistake that the expression may have. Usually empty."""
        has_seconds = len(self._translation.parts) == 6
        found = self._translation.warnings + expression_warnings(self._fields, has_seconds)
        if self._dates.years and self._next(_seconds(datetime.now(UTC), "now")) == NEVER:
            found.append("Its year field allows no more runs.")
        return found

    @property
    def _stored_form(self) -> str:
        """The expression as the first release can read it, if there is such a form."""
        has_plain_form = self._translation.rewritten and self._dates == DateFilter()
        return " ".join(self._translation.parts) if has_plain_form else self._expression

    @property
    def _five_fields(self) -> str | None:
        """The expression without its second, if that changes no run by as much as a minute."""
        is_plain = self._fields.second.isdigit() and self._dates == DateFilter()
        return " ".join(self._fields[1:]) if is_plain else None

    def explain(self) -> str:
        """Describe the expression in a sentence, such as "At 03:30 every day (Asia/Bangkok)"."""
        from cronsim import CronSim

        sentence = CronSim(self._fields.text, _EPOCH).explain()
        if self._dates.day is not None:
            sentence = sentence.removesuffix(" every day")
        return f"{sentence}{self._dates.explain()} ({self._tz})"

    def next(self, after: datetime) -> datetime:
        """Return the first tick that is later than `after`, in this expression's time zone.

        Raises:
            InvalidArgument: `after` is not a datetime with a time zone.
            InvalidCron: The expression has a year field, and no tick after that time.
        """
        if (tick := self._next(_seconds(after, "after"))) == NEVER:
            raise self._invalid(f"its year field allows no run after {after:%Y-%m-%d %H:%M}")
        return self._local(tick)

    def _latest(self, at: datetime) -> datetime:
        """Return the last tick at or before `at`. It bisects with `next`, so the two agree."""
        end, span = _seconds(at, "at"), 1
        while (tick := self._next(end - span)) > end:
            if span > _HORIZON:
                raise self._invalid("it has no earlier tick")
            span *= 4
        # From here on the answer lies between tick and end.
        while (following := self._next(tick)) <= end:
            middle = (following + end) // 2
            if (later := self._next(middle)) <= end:
                tick = later
            else:
                tick, end = following, middle
        return self._local(tick)

    def _next(self, after: int) -> int:
        local = self._local(after)
        tick = self._first_tick(local.replace(tzinfo=None), after)
        if not self._fields.fixed_time:
            repeat = int(local.replace(fold=1).timestamp())
            if after < repeat:
                # The clocks are about to go back, to wall times that have already passed.
                change = self._offset_change(after, repeat)
                tick = min(tick, self._first_tick(self._wall_time(change) - _SECOND, change - 1))
        return tick

    def _first_tick(self, wall: datetime, after: int) -> int:
        """The first tick later than `after` among the wall times later than `wall`."""
        fixed_time, walls = self._fields.fixed_time, self._matching_wall_times(wall)
        while match := next(walls, None):
            first = int(match.replace(tzinfo=self._tz, fold=0).timestamp())
            second = int(match.replace(tzinfo=self._tz, fold=1).timestamp())
            if first > second:  # the clocks skip this time
                change = self._offset_change(second, first)
                if fixed_time:
                    return change
                if change > after + _HORIZON:
                    raise self._invalid(f"its hour field only matches times that {self._tz} skips")
                walls = self._matching_wall_times(self._wall_time(change) - _SECOND)
            elif first > after:
                return first
            elif second > after and not fixed_time:
                return second
        if self._dates.years:
            return NEVER
        raise self._invalid("no date matches its day-of-month, month and day-of-week fields")

    def _matching_wall_times(self, after: datetime) -> Iterator[datetime]:
        from cronsim import CronSim

        if self._dates == DateFilter():
            yield from CronSim(self._fields.text, after)
            return
        last_year = self._dates.years[-1] if self._dates.years else after.year + 50
        while after.year <= last_year and (match := next(CronSim(self._fields.text, after), None)):
            day = self._dates.first_from(match.date())
            if day is None:
                return
            if day == match.date():
                yield (after := match)
            else:
                after = datetime.combine(day, time()) - _SECOND

    def _offset_change(self, before: int, after: int) -> int:
        """The instant, between the two, at which the zone's offset changes."""
        offset = self._local(before).utcoffset()
        while after - before > 1:
            middle = (before + after) // 2
            if self._local(middle).utcoffset() == offset:
                before = middle
            else:
                after = middle
        return after

    def _local(self, instant: int) -> datetime:
        return datetime.fromtimestamp(instant, self._tz)

    def _wall_time(self, instant: int) -> datetime:
        return self._local(instant).replace(tzinfo=None)

    def _invalid(self, reason: str) -> InvalidCron:
        return InvalidCron(f"cron {self._expression[:100]!r}: {reason}")

    def _meaning(self) -> tuple[object, ...]:
        return self._fields, self._dates, str(self._tz)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Cron):
            return NotImplemented
        return self._meaning() == other._meaning()

    def __hash__(self) -> int:
        return hash(self._meaning())

    def __repr__(self) -> str:
        return f"Cron({self._expression!r}, tz={str(self._tz)!r})"


def _seconds(moment: datetime, name: str) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidArgument(
            f"{name!r} must be a datetime with a time zone, like datetime.now(UTC), got {moment!r}"
        )
    return math.floor(moment.replace(microsecond=0).timestamp())


def _zone(tz: object) -> ZoneInfo:
    if isinstance(tz, ZoneInfo):
        return tz
    if not isinstance(tz, str) and tz is not UTC:
        raise InvalidCron(f"tz must be a name like 'Asia/Bangkok' or a ZoneInfo, got {tz!r}")
    return _named_zone("_".join(str(tz).split()))


@functools.lru_cache(maxsize=1024)
def _named_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        names = _names_by_lower()
    if name.lower() in names:
        return ZoneInfo(names[name.lower()])
    import difflib

    cities = {lower.rpartition("/")[2]: known for lower, known in names.items()}
    close = difflib.get_close_matches(name[:100].lower().rpartition("/")[2], cities, 1, 0.75)
    advice = f"did you mean {cities[close[0]]!r}?" if close else "use a name like 'Asia/Bangkok'"
    raise InvalidCron(f"tz {name[:100]!r} is not a known time zone; {advice}")


@functools.cache
def _names_by_lower() -> dict[str, str]:
    """Only read when a name isn't found as written, because it opens every zone's file."""
    return {name.lower(): name for name in sorted(available_timezones())}

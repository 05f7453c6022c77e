"""The parts of an expression that cronsim cannot read: years, and days such as 15W and L-3."""

import calendar
import re
from datetime import date, timedelta
from typing import NamedTuple

from tarry._cron.fields import ExpressionError

FIRST_YEAR, LAST_YEAR = 1970, 2199

SPECIAL_DAY = re.compile(r"L-([0-9]{1,2})(W?)|([0-9]{1,2})W")
_YEAR_TERM = re.compile(r"(?:\*|([0-9]{4})(?:-([0-9]{4}))?)(?:/([1-9][0-9]*))?")


class DateFilter(NamedTuple):
    years: tuple[int, ...] = ()  # sorted; empty for every year
    day: int | None = None  # from 1, or from 0 downwards to count back from the month's last day
    nearest_weekday: bool = False

    @classmethod
    def parse(cls, year: str, day: str | None) -> "DateFilter":
        years = () if year in ("*", "?", "*/1") else _years(year)
        if day is None or (match := SPECIAL_DAY.fullmatch(day)) is None:
            return cls(years)
        number = int(match[3]) if match[3] else -int(match[1])
        if not (1 <= number <= 31 if match[3] else number >= -30):
            raise ExpressionError(
                f"the day-of-month field {day!r} is not valid; it takes 1W to 31W, and up to L-30"
            )
        return cls(years, number, day.endswith("W"))

    def first_from(self, start: date) -> date | None:
        """Return the first date from `start` on that passes, or None after the last year."""
        while True:
            if self.years and start.year not in self.years:
                year = next((year for year in self.years if year > start.year), None)
                if year is None:
                    return None
                start = date(year, 1, 1)
            if self.day is None:
                return start
            if (found := self._in_month(start, self.day)) and found >= start:
                return found
            start = (start.replace(day=1) + timedelta(days=31)).replace(day=1)

    def _in_month(self, month: date, day: int) -> date | None:
        last = calendar.monthrange(month.year, month.month)[1]
        day = day if day > 0 else last + day
        if not 1 <= day <= last:
            return None
        weekday = month.replace(day=day).weekday()
        if self.nearest_weekday and weekday == calendar.SATURDAY:
            day += 2 if day == 1 else -1  # it never leaves the month
        elif self.nearest_weekday and weekday == calendar.SUNDAY:
            day += -2 if day == last else 1
        return month.replace(day=day)

    def explain(self) -> str:
        """Return the words to add to the sentence about the other fields."""
        text = ""
        if self.day is not None:
            before = f"{-self.day} day{'' if self.day == -1 else 's'} before the last day"
            day = f"day {self.day}" if self.day > 0 else before
            nearest = "on the weekday nearest to " if self.nearest_weekday else ""
            text = f", only {nearest}{day} of the month"
        if len(self.years) > 2 and self.years[-1] - self.years[0] == len(self.years) - 1:
            return f"{text}, from {self.years[0]} to {self.years[-1]}"
        if self.years:
            more = f" and {len(self.years) - 5} more years" if len(self.years) > 5 else ""
            return f"{text}, in {', '.join(map(str, self.years[:5]))}{more}"
        return text


def _years(text: str) -> tuple[int, ...]:
    years: set[int] = set()
    for term in text.split(","):
        first = last = 0
        if match := _YEAR_TERM.fullmatch(term):
            first = int(match[1] or FIRST_YEAR)
            last = int(match[2] or (first if match[1] and not match[3] else LAST_YEAR))
        if not (match and FIRST_YEAR <= first <= last <= LAST_YEAR):
            raise ExpressionError(
                f"the year field {text!r} is not valid; it takes {FIRST_YEAR}-{LAST_YEAR}"
            )
        years.update(range(first, last + 1, int(match[3] or 1)))
    return tuple(sorted(years))

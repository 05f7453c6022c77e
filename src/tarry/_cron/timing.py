"""When a schedule ticks: by a cron expression or at an interval. Times are epoch seconds."""

import functools
import hashlib
import math
from collections.abc import Iterator
from itertools import islice
from zoneinfo import ZoneInfo

import msgspec

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._cron.expression import Cron
from tarry._errors import InvalidArgument

SHORTEST_INTERVAL = 0.1
MAX_COUNT = 1000  # a cron expression's ticks are counted one by one, up to this many

_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


class Timing(msgspec.Struct, frozen=True, omit_defaults=True):
    """Intervals count from the epoch, so neither a restart nor a slow run moves their ticks."""

    cron: str | None = None
    tz: str = "UTC"
    every: float | None = None
    # The user's line, if `cron` is a plainer form of it. Only for display: the first release
    # drops this field.
    written: str | None = None

    @classmethod
    def of(
        cls, cron: str | Cron | None, every: Duration | None, tz: str | ZoneInfo | None
    ) -> "Timing":
        if cron is not None and every is None:
            if not isinstance(cron, Cron):
                cron = Cron(cron, "UTC" if tz is None else tz)
            elif tz is not None:
                raise InvalidArgument(f"{cron!r} has its own zone, so leave tz out")
            stored = cron._stored_form
            _parsed(stored, str(cron.tz))  # other hosts must find the zone by its name
            written = None if stored == cron.expression else cron.expression
            return cls(stored, str(cron.tz), written=written)
        if cron is not None or every is None:
            raise InvalidArgument("give a schedule either cron= or every=")
        if tz is not None:
            raise InvalidArgument("an interval has no time zone; for a time of day, use cron=")
        interval = round(checks.seconds(every, "every"), 3)
        if interval < SHORTEST_INTERVAL:
            raise InvalidArgument(f"every must be at least {SHORTEST_INTERVAL} s, got {every!r}")
        return cls(every=interval)

    def next(self, after: float) -> float:
        if self.cron:
            return _next(self.cron, self.tz, math.floor(after))
        return self._nth(self._index(after) + 1)

    def latest(self, at: float) -> float:
        """The last tick at or before `at`."""
        if self.cron:
            return _latest(self.cron, self.tz, math.floor(at))
        return self._nth(self._index(at))

    def before(self, at: float) -> float:
        return self.latest(at - 0.001)

    def between(self, first: float, end: float) -> Iterator[float]:
        """The tick `first` and those after it, up to and including `end`."""
        while first <= end:
            yield first
            first = self.next(first)

    def count(self, first: float, last: float) -> int:
        if self.cron:
            return sum(1 for _ in islice(self.between(first, last), MAX_COUNT))
        return self._index(last) - self._index(first) + 1

    def _nth(self, index: int) -> float:
        return index * round((self.every or 0) * 1000) / 1000

    def _index(self, at: float) -> int:
        # Integers avoid rounding, which could put a tick into the interval before its own.
        return round(at * 1_000_000) // (round((self.every or 0) * 1000) * 1000)

    def warnings(self) -> list[str]:
        return _parsed(self.written or self.cron, self.tz).warnings if self.cron else []

    def crontab(self) -> str | None:
        """Return five fields with the same meaning, to the minute, if there are any."""
        return _parsed(self.cron, self.tz)._five_fields if self.cron else None

    def explain(self) -> str:
        if self.cron:
            return _explained(self.cron, self.tz)
        every = self.every or 0
        unit, size = next(((u, s) for u, s in _UNITS if every % s == 0), ("second", 1))
        return f"Every {unit}" if every == size else f"Every {every / size:.12g} {unit}s"

    def format(self, tick: float) -> str:
        local = checks.moment(tick).astimezone(ZoneInfo(self.tz))
        return f"{local:%Y-%m-%d %H:%M:%S} {self.tz}"


def offset(name: str, spread: float) -> float:
    """Return the delay after each tick for the schedule of this name. All hosts get the same."""
    share = int.from_bytes(hashlib.sha256(name.encode()).digest()[:6]) / (1 << 48)
    return math.floor(share * spread * 1000) / 1000


# Cached, because many schedules often share an expression and are due together.
_parsed = functools.lru_cache(maxsize=16384)(Cron)


@functools.lru_cache(maxsize=16384)
def _next(cron: str, tz: str, after: int) -> float:
    return float(_parsed(cron, tz)._next(after))


@functools.lru_cache(maxsize=1024)
def _latest(cron: str, tz: str, at: int) -> float:
    return _parsed(cron, tz)._latest(checks.moment(at)).timestamp()


@functools.lru_cache(maxsize=16384)
def _explained(cron: str, tz: str) -> str:
    return _parsed(cron, tz).explain()

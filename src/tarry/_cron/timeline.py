"""When schedules fire over a stretch of time, and where they crowd together."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from tarry._core.checks import moment
from tarry._cron.expression import InvalidCron
from tarry._cron.status import ScheduleStatus
from tarry._cron.timing import Timing, offset

_FREQUENT = 48  # runs a day, above which a schedule meets others whatever its minute


class PileUp(NamedTuple):
    at: datetime  # the next such minute
    names: list[str]


def runs(schedule: ScheduleStatus, start: datetime, end: datetime, limit: int) -> list[datetime]:
    """The first `limit` times after `start`, and up to `end`, that its rule and spread give."""
    timing = Timing(schedule.cron, schedule.tz, schedule.every)
    shift = offset(schedule.name, schedule.spread)
    try:
        ticks = timing.between(timing.next(start.timestamp() - shift), end.timestamp() - shift)
        return [moment(tick + shift) for tick in islice(ticks, limit)]
    except InvalidCron:  # its warnings say why
        return []


def pile_ups(schedules: Iterable[ScheduleStatus], now: datetime) -> list[PileUp]:
    """Groups that start in the same minute, within a day or at their next run. Largest first."""
    minutes: dict[datetime, list[str]] = {}
    for schedule in schedules:
        if schedule.next_run:
            times = runs(schedule, now, now + timedelta(days=1), _FREQUENT + 1)
            if len(times) <= _FREQUENT:
                starts = {t.replace(second=0, microsecond=0) for t in times or [schedule.next_run]}
                for minute in starts:
                    minutes.setdefault(minute, []).append(schedule.name)
    groups: dict[tuple[str, ...], datetime] = {}
    for minute, names in sorted(minutes.items()):
        if len(names) > 1:
            groups.setdefault(tuple(names), minute)
    piles = [PileUp(minute, list(names)) for names, minute in groups.items()]
    return sorted(piles, key=lambda pile: -len(pile.names))

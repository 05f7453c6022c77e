"""The future runs of schedules, and the schedules that start in the same minute."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from tarry._core.checks import moment
from tarry._cron.expression import InvalidCron
from tarry._cron.status import ScheduleStatus
from tarry._cron.timing import Timing, offset

_FREQUENT = 48  # runs a day; a more frequent schedule cannot avoid the others


class SameMinuteGroup(NamedTuple):
    at: datetime  # the next such minute
    names: list[str]


def runs(schedule: ScheduleStatus, start: datetime, end: datetime, limit: int) -> list[datetime]:
    """Return up to `limit` times of runs after `start` and until `end`, with the spread."""
    timing = Timing(schedule.cron, schedule.tz, schedule.every)
    shift = offset(schedule.name, schedule.spread)
    try:
        ticks = timing.between(timing.next(start.timestamp() - shift), end.timestamp() - shift)
        return [moment(tick + shift) for tick in islice(ticks, limit)]
    except InvalidCron:  # the schedule's warnings show this error
        return []


def same_minute_groups(schedules: Iterable[ScheduleStatus], now: datetime) -> list[SameMinuteGroup]:
    """Find schedules that start together within a day, or at their next run. Largest first."""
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
    found = [SameMinuteGroup(minute, list(names)) for names, minute in groups.items()]
    return sorted(found, key=lambda group: -len(group.names))

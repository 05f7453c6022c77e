"""Which of a schedule's due ticks get a job."""

from itertools import islice
from typing import NamedTuple

from tarry._cron.records import ScheduleRule

MAX_CATCH_UP = 100


class CatchUpPlan(NamedTuple):
    run: list[float]
    missed: tuple[float, float] | None  # the first and last of the ticks that get no job
    late: bool


def plan_catch_up(rule: ScheduleRule, first: float, now: float, late_before: float) -> CatchUpPlan:
    """Plan the ticks from `first` until `now`. A tick that was due before `late_before` is late."""
    timing, cutoff = rule.timing, late_before - rule.offset
    end = max(first, now - rule.offset)  # `first` is due, even if rounding says no
    ticks = list(islice(timing.between(first, end), MAX_CATCH_UP + 1))
    complete, late = len(ticks) <= MAX_CATCH_UP, first < cutoff
    last = ticks[-1] if complete else timing.latest(end)
    # If runs may overlap, a short delay loses no tick.
    if rule.catch_up == "all" or (rule.overlap and not late):
        run = ticks if complete else [last]
        while not complete and len(run) < MAX_CATCH_UP:
            run.insert(0, timing.before(run[0]))
    else:
        run = [] if rule.catch_up == "none" and last < cutoff else [last]
    if run and run[0] == first:
        return CatchUpPlan(run, None, late)
    return CatchUpPlan(run, (first, timing.before(run[0]) if run else last), late)

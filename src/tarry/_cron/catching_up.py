"""Which of a schedule's due ticks get a job."""

from itertools import islice
from typing import NamedTuple

from tarry._cron.records import Rule

MAX_CATCH_UP = 100


class Plan(NamedTuple):
    run: list[float]
    missed: tuple[float, float] | None  # the first and last of those that get none
    late: bool


def plan(rule: Rule, first: float, now: float, late_before: float) -> Plan:
    """For the ticks from `first` until `now`. Those due before `late_before` were missed."""
    timing, cutoff = rule.timing, late_before - rule.offset
    end = max(first, now - rule.offset)  # it is due, whatever the subtraction rounds to
    ticks = list(islice(timing.between(first, end), MAX_CATCH_UP + 1))
    complete, late = len(ticks) <= MAX_CATCH_UP, first < cutoff
    last = ticks[-1] if complete else timing.latest(end)
    # A mere hiccup loses no tick of a schedule that could have run them all.
    if rule.catch_up == "all" or (rule.overlap and not late):
        run = ticks if complete else [last]
        while not complete and len(run) < MAX_CATCH_UP:
            run.insert(0, timing.before(run[0]))
    else:
        run = [] if rule.catch_up == "none" and last < cutoff else [last]
    if run and run[0] == first:
        return Plan(run, None, late)
    return Plan(run, (first, timing.before(run[0]) if run else last), late)

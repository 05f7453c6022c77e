"""The periods in which a schedule has fired its ticks.

If the store's clock steps back, these ranges tell which ticks must not fire again.
"""

from tarry._cron.timing import Timing

Ranges = list[tuple[float, float]]  # the first and last tick of each; sorted, with no overlap

MAX_RANGES = 8


def next_unfired(ranges: Ranges, timing: Timing, after: float) -> float:
    """Return the first tick after `after` that is in none of the ranges."""
    tick = timing.next(after)
    for first, last in ranges:
        if first <= tick <= last:
            tick = timing.next(last)
    return tick


def with_tick(ranges: Ranges, timing: Timing, tick: float) -> Ranges:
    """Return the ranges with `tick` added."""
    before = [it for it in ranges if it[1] < tick]
    after = ranges[len(before) :]
    if after and after[0][0] <= tick:
        return ranges
    first = before.pop()[0] if before and timing.next(before[-1][1]) >= tick else tick
    ranges = [*before, (first, tick), *after]
    if len(ranges) > MAX_RANGES:
        # Join the two nearest. The ticks between them then count as fired, which repeats none.
        at = min(range(len(ranges) - 1), key=lambda at: ranges[at + 1][0] - ranges[at][1])
        ranges[at : at + 2] = [(ranges[at][0], ranges[at + 1][1])]
    return ranges

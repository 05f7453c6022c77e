"""The overview's charts, as numbers. The template draws them as SVG."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from tarry._jobs.api.overview import Overview
from tarry._jobs.model import activity
from tarry._jobs.model.activity import Activity
from tarry._stores.contract import Store

WINDOWS = {5: 10, 15: 10, 60: 60}  # minutes shown: seconds in a bar


@dataclass
class Chart:
    values: list[float]

    @property
    def top(self) -> float:
        """A round number that no bar exceeds."""
        highest = max(*self.values, 1)
        unit: int = 10 ** math.floor(math.log10(highest))
        return next(unit * step for step in (1, 2, 4, 6, 8, 10) if unit * step >= highest)


@dataclass
class Charts:
    start: int
    step: int
    succeeded: Chart
    failed: Chart
    wait: Chart


def charts(store: Store, summary: Overview, minutes: int, queue: str | None) -> Charts:
    step = WINDOWS[minutes]
    # The wait of a paused queue only grows, and would hide the others.
    paused = {one.name for one in summary.queues if one.paused} - {queue}
    bars = [Activity() for _ in range(minutes * 60 // step)]
    start = (int(summary.now) // step + 1 - len(bars)) * step
    for at, by_queue in activity.recent(store).items():
        if 0 <= (place := (at - start) // step) < len(bars):
            for name, done in by_queue.items():
                if queue in (None, name):
                    bars[place].add(replace(done, wait=0) if name in paused else done)
    return Charts(
        start,
        step,
        Chart([bar.succeeded for bar in bars]),
        Chart([bar.failed for bar in bars]),
        Chart([bar.wait for bar in bars]),
    )

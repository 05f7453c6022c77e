"""Each tick of the every-second schedule has one job, which starts no sooner than the tick."""

from tests.chaos.history import grouped
from tests.chaos.settings import DRIFT


def one_job(history):
    by_tick = grouped(history.runs_by_task["tick"], lambda run: run.facts["tick"])
    # A job that always crashed before its first line left no tick in the journal.
    unknown = sum(
        stored["task"] == "tick" and stored["state"] == "failed" and not history.runs_of[job]
        for job, stored in history.stored.items()
    )
    for span in history.events["tick_range"]:
        for tick in sorted({*by_tick, *range(span["first"], span["last"] + 1)}):
            jobs = {run.job for run in by_tick[tick]}
            if not jobs and unknown:
                unknown -= 1
            elif len(jobs) != 1 or tick % 1:
                yield f"the tick at {tick} has {len(jobs)} jobs"
            else:
                early = tick - span["clock"] - min(run.start for run in by_tick[tick])
                yield early > DRIFT and f"the tick at {tick} ran {early:.2f} s early"

"""A job that ends in a caller's transaction tells the features after that has committed."""

from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.timers import set_timer

TIMER = "completed"


def defer(change: Change, job: Entry) -> None:
    # Telling them now would hold a batch's or a limit's record until the caller commits.
    if job.notes.linked:
        job.notes.unsettled = True
        set_timer(change, TIMER, job.row.id, at=change.now)


def settle(engine: Engine, ids: list[str]) -> None:
    def decide(change: Change) -> None:
        for job in filter(None, map(change.job, ids)):
            lifecycle.settle(engine, change, job)

    engine.change(decide, ids, wait=False)

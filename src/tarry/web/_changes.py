"""Replaying and cancelling, only while the job is in the state in which the caller saw it.

Without that check, a second click on Replay could run a job that the first had just repaired.
"""

from collections.abc import Callable
from time import monotonic

import msgspec

from tarry._errors import InvalidState, JobNotFound
from tarry._jobs import lifecycle
from tarry._jobs.change import Change
from tarry._jobs.engine import Engine
from tarry._jobs.job import not_found
from tarry._stores.contract import FINAL, State
from tarry.web._search import Filter, find

MOST_CHANGED = 200
_PATIENCE = 2.0

Act = Callable[[Engine, str, State | None], None]


class Changed(msgspec.Struct):
    """`skipped` jobs had moved on, or were not allowed to. Pass `next` as `before` to go on."""

    changed: int
    skipped: int
    next: str | None


def _change(engine: Engine, job_id: str, seen: State | None, *, revive: bool) -> None:
    def decide(change: Change) -> None:
        job = change.job(job_id)
        if job is None:
            raise not_found(job_id)
        state = job.row.state
        if seen and state is not seen:
            raise InvalidState(f"job {job_id} is {state} now, not {seen}")
        if (state in FINAL) != revive:
            verb = "replayed" if revive else "cancelled"
            raise InvalidState(f"job {job_id} is {state}, so it cannot be {verb}")
        if revive:
            lifecycle.replay(engine, change, job)
        else:
            lifecycle.cancel(engine, change, job, "on request")

    engine.change(decide, [job_id])


def replay(engine: Engine, job_id: str, seen: State | None) -> None:
    _change(engine, job_id, seen, revive=True)
    if engine.inline:
        engine.inline()


def cancel(engine: Engine, job_id: str, seen: State | None) -> None:
    _change(engine, job_id, seen, revive=False)


def in_bulk(engine: Engine, act: Act, wanted: Filter) -> Changed:
    """Goes from newer jobs to older, so one that fails again at once is not met again."""
    found, deadline = find(engine, wanted, MOST_CHANGED), monotonic() + _PATIENCE
    done = Changed(0, 0, found.next)
    for row in found.rows:
        try:
            act(engine, row.id, row.state)
            done.changed += 1
        except (InvalidState, JobNotFound):
            done.skipped += 1
        if monotonic() > deadline and row is not found.rows[-1]:
            done.next = row.id
            break
    return done

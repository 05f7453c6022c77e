"""Replaying and cancelling, only while the job is in the state in which the caller saw it.

Without that check, a second click on Replay could run a job that the first had just repaired.
"""

from collections.abc import Callable
from time import monotonic

import msgspec

from tarry._errors import InvalidState, JobNotFound
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import not_found
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import FINAL, State
from tarry.web._search import JobQuery, find

MAX_CHANGED = 200
_TIME_LIMIT = 2.0

JobAction = Callable[[Engine, str, State | None], None]


class Changed(msgspec.Struct):
    """`skipped` counts jobs that could not be changed. Pass `next` as `before` to continue."""

    changed: int
    skipped: int
    next: str | None


def _apply(
    engine: Engine, job_id: str, expected: State | None, *, is_replay: bool, kill: bool = False
) -> None:
    def decide(tx: JobTransaction) -> None:
        job = tx.job(job_id)
        if job is None:
            raise not_found(job_id)
        if job.needs_newer_release:
            raise InvalidState(f"job {job_id} needs a newer release of tarry: use that one")
        state = job.row.state
        if expected and state is not expected:
            raise InvalidState(f"job {job_id} is {state} now, not {expected}")
        if (state in FINAL) != is_replay:
            verb = "replayed" if is_replay else "cancelled"
            raise InvalidState(f"job {job_id} is {state}, so it cannot be {verb}")
        if is_replay:
            lifecycle.replay(engine, tx, job)
        else:
            lifecycle.cancel(engine, tx, job, "on request", kill=kill)

    engine.transact(decide, [job_id])


def replay(engine: Engine, job_id: str, expected: State | None) -> None:
    _apply(engine, job_id, expected, is_replay=True)
    if engine.inline:
        engine.inline()


def cancel(engine: Engine, job_id: str, expected: State | None, kill: bool = False) -> None:
    _apply(engine, job_id, expected, is_replay=False, kill=kill)


def in_bulk(engine: Engine, action: JobAction, wanted: JobQuery) -> Changed:
    """Act on matching jobs, from newer to older. So a job that fails again is not found twice."""
    found, deadline = find(engine, wanted, MAX_CHANGED), monotonic() + _TIME_LIMIT
    done = Changed(0, 0, found.next)
    for row in found.rows:
        try:
            action(engine, row.id, row.state)
            done.changed += 1
        except (InvalidState, JobNotFound):
            done.skipped += 1
        if monotonic() > deadline and row is not found.rows[-1]:
            done.next = row.id
            break
    return done

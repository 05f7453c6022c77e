"""Replaying and cancelling, only while the job is in the state in which the caller saw it.

Without that check, a second click on Replay could run a job that the first had just repaired.
"""

from collections.abc import Callable

import msgspec

from tarry._errors import InvalidState
from tarry._jobs.features.workflows.replay import replay_from
from tarry._jobs.state import actions, bulk
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import not_found
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import State
from tarry.web._query import JobQuery
from tarry.web._search import find

MAX_CHANGED = bulk.PAGE

JobAction = Callable[[Engine, JobTransaction, LoadedJob], bool]


class Changed(msgspec.Struct, omit_defaults=True):
    """`skipped` counts jobs that could not be changed. Pass `next` as `before` to continue.

    With `explain=true`, `refusal` says why the first of them could not.
    """

    changed: int
    skipped: int
    next: str | None
    refusal: str | None = None


def replay(engine: Engine, tx: JobTransaction, job: LoadedJob, step: str | None = None) -> bool:
    return replay_from(engine, tx, job, step)


def cancel(engine: Engine, tx: JobTransaction, job: LoadedJob, kill: bool = False) -> bool:
    if not actions.cancel(engine, tx, job, kill):
        raise InvalidState(f"job {job.row.id} is {job.row.state}, so it cannot be cancelled")
    return True


def run_now(engine: Engine, tx: JobTransaction, job: LoadedJob) -> bool:
    return actions.run_now(tx, job)


def _in_state(engine: Engine, action: JobAction, expected: State | None) -> bulk.Change:
    def change(tx: JobTransaction, job: LoadedJob) -> bool:
        if expected and job.row.state is not expected:
            raise InvalidState(f"job {job.row.id} is {job.row.state} now, not {expected}")
        return action(engine, tx, job)

    return change


def _run_inline(engine: Engine, action: JobAction) -> None:
    if engine.inline and getattr(action, "func", action) is not cancel:
        engine.inline()


def on_one(engine: Engine, action: JobAction, job_id: str, expected: State | None) -> None:
    def decide(tx: JobTransaction) -> None:
        if (job := tx.job(job_id)) is None:
            raise not_found(job_id)
        _in_state(engine, action, expected)(tx, job)

    engine.transact(decide, [job_id])
    _run_inline(engine, action)


def in_bulk(engine: Engine, action: JobAction, wanted: JobQuery, explain: bool) -> Changed:
    """Act on matching jobs, from newer to older. So a job that fails again is not found twice."""
    found = find(engine, wanted, MAX_CHANGED)
    change = _in_state(engine, action, wanted.where().state)
    changed, refusals = bulk.change_rows(engine, found.rows, change)
    _run_inline(engine, action)
    refusal = str(refusals[0]) if refusals and explain else None
    return Changed(changed, len(found.rows) - changed, found.next, refusal)

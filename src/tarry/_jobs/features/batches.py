"""Counting a batch's members as they end, and releasing its callbacks.

Callbacks are stored with the batch, as waiting jobs, so each exists exactly once.
"""

from collections.abc import Sequence

import msgspec

from tarry._core.ids import series
from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Feature
from tarry._jobs.policy import KEEP_FAILED
from tarry._stores.contract import JobRow, State

GATE = "batch"


class Tally(msgspec.Struct):
    first: str  # the members' ids run on from this one
    total: int
    ended: dict[State, int] = {}
    callbacks: dict[str, str] = {}  # the ids of those that are still to be decided


def record_key(batch_id: str) -> str:
    return f"batch/{batch_id}"


def _possible_callbacks(tally: Tally) -> list[str]:
    """A batch's callbacks have the ids just before its first member."""
    return series(tally.first, 3, start=-3)


def _may_still_run(callback: Entry) -> bool:
    state = callback.row.state
    return callback.notes.blocked if state is State.CANCELLED else state is not State.SUCCEEDED


def update(engine: Engine, change: Change, batch_id: str, tally: Tally) -> None:
    done = sum(tally.ended.values()) == tally.total
    change.store(record_key(batch_id), tally, change.now + KEEP_FAILED if done else None)

    def callback(name: str) -> Entry | None:
        return change.job(tally.callbacks.pop(name)) if name in tally.callbacks else None

    def release(job: Entry | None) -> None:
        if job and job.row.gate == GATE:
            lifecycle.unblock(change, job)
        elif job and job.notes.blocked:
            lifecycle.replay(engine, change, job)

    if tally.ended.get(State.FAILED):
        release(callback("catch"))
    if not done:
        return
    release(callback("always"))
    if unneeded := callback("catch"):
        lifecycle.cancel(engine, change, unneeded, "no member of its batch failed")
        unneeded.row.due = change.now
    if tally.ended.get(State.SUCCEEDED, 0) == tally.total:
        release(callback("then"))
    elif (then := tally.callbacks.get("then")) and (job := change.job(then)) and job.row.gate:
        job.notes.blocked = True  # it stays listed, to run if replays make the batch succeed
        lifecycle.cancel(engine, change, job, "not every member of its batch succeeded")


class Batches(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def ended(self, change: Change, job: Entry) -> None:
        self._count(change, job, job.row.state, +1)

    def replayed(self, change: Change, job: Entry, was: JobRow) -> None:
        self._count(change, job, was.state, -1)

    def pinned(self, jobs: Sequence[Entry]) -> set[str]:
        """A callback may read the members' results, also when it runs after a replay."""
        store = self._engine.core.store
        batches = {record_key(job.notes.batch) for job in jobs if job.notes.batch}
        if not batches:
            return set()
        tallies = [msgspec.json.decode(data, type=Tally) for data in store.read(batches).values()]
        rows = store.get([job_id for tally in tallies for job_id in _possible_callbacks(tally)])
        needed = {job.notes.callback_of for job in map(Entry, rows.values()) if _may_still_run(job)}
        return {job.row.id for job in jobs if job.notes.batch and job.notes.batch in needed}

    def repair(self, change: Change, job: Entry) -> str | None:
        if job.row.gate != GATE or not (batch_id := job.notes.callback_of):
            return None
        tally = change.load(record_key(batch_id), Tally)
        if tally is None or job.row.id not in tally.callbacks.values():
            lifecycle.cancel(self._engine, change, job, "its batch has lost track of it")
            job.row.due = max(job.row.due, change.now + KEEP_FAILED)  # so that it can be replayed
            return f"waited for batch {batch_id}, which no longer listed it"
        update(self._engine, change, batch_id, tally)
        return None if job.row.gate else f"still waited for batch {batch_id}"

    def _count(self, change: Change, job: Entry, state: State, step: int) -> None:
        if (batch_id := job.notes.batch) and (tally := change.load(record_key(batch_id), Tally)):
            tally.ended[state] = tally.ended.get(state, 0) + step
            update(self._engine, change, batch_id, tally)

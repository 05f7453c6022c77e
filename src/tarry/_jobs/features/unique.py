"""Unique and debounced jobs: a record under the call's key names the job that stands for it."""

from collections.abc import Mapping

from tarry._core import checks
from tarry._errors import InvalidState
from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Feature
from tarry._jobs.features import files
from tarry._stores.contract import FINAL, JobRow, State


def _holder(change: Change, key: str, task: Definition | None) -> bytes | None:
    """The id of the job that holds the key, under any of its task's names."""
    keys = [key, *task.renamed(key)] if task else [key]
    return next(filter(None, [change.record(one) for one in keys]), None)


def absorb(change: Change, job: Entry, task: Definition | None) -> str | None:
    """The id of the job that takes this new one's place. With None, the new one holds the key."""
    key = job.notes.unique or job.notes.debounce
    if key is None:
        return None
    holder = _holder(change, key, task)
    if task and task.policy.debounce:
        wait = checks.seconds(task.policy.debounce.wait, "debounce")
        job.row.state, job.row.due = State.SCHEDULED, max(job.row.due, change.now + wait)
        twin = change.job(holder.decode()) if holder else None
        if twin and _can_take_over(twin, job):
            _take_over(change, twin, job)
            return twin.row.id
    elif holder:
        return holder.decode()
    change.tx.put(key, job.row.id.encode())
    return None


def _can_take_over(twin: Entry, job: Entry) -> bool:
    waits = twin.row.state in (State.SCHEDULED, State.READY) and twin.row.token is None
    alike = all(getattr(twin.row, f) == getattr(job.row, f) for f in ("queue", "priority", "owner"))
    return waits and alike and not twin.notes.parked and twin.notes.after == job.notes.after


def _take_over(change: Change, twin: Entry, job: Entry) -> None:
    twin.row.payload, twin.row.state, twin.row.due = job.row.payload, job.row.state, job.row.due
    twin.notes.limits, twin.notes.expires_at = job.notes.limits, job.notes.expires_at
    twin.notes.expires_in = job.notes.expires_in
    if twin.notes.expires_in is not None:
        twin.notes.expires_in += change.now - twin.row.enqueued_at
    files.attach(change, twin, job.notes.files)
    change.save(twin)


class UniqueKeys(Feature):
    checked_records: Mapping[str, int] = {"unique/": 100}

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def repair_record(self, change: Change, key: str) -> str | None:
        if (holder := change.record(key)) is None:
            return None
        job = change.job(holder.decode())
        if job and (job.row.state not in FINAL or job.needs_newer_release):
            return None
        if job:
            lifecycle.settle(self._engine, change, job)
        change.tx.delete(key)
        return f"job {holder.decode()} had ended, but still held its unique key"

    def ended(self, change: Change, job: Entry) -> None:
        key = job.notes.unique or job.notes.debounce
        if key and change.record(key) == job.row.id.encode():
            change.tx.delete(key)

    def replayed(self, change: Change, job: Entry, was: JobRow) -> None:
        if key := job.notes.unique:
            if (holder := _holder(change, key, self._engine.tasks.get(job.row.task))) is None:
                change.tx.put(key, job.row.id.encode())
            elif not job.notes.after:  # a revived dependant must not undo its upstream's replay
                raise InvalidState(
                    f"job {job.row.id} is unique, and its twin {holder.decode()} has not ended"
                )

"""Unique and debounced jobs: a record under the call's key names the job that stands for it."""

from tarry._core import checks
from tarry._errors import InvalidState
from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._jobs.feature import Feature
from tarry._jobs.features import files
from tarry._stores.contract import JobRow, State


def absorb(change: Change, job: Entry, task: Definition | None) -> str | None:
    """The id of the job that takes this new one's place. With None, the new one holds the key."""
    key = job.notes.unique or job.notes.debounce
    if key is None:
        return None
    holder = change.record(key)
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
    def ended(self, change: Change, job: Entry) -> None:
        key = job.notes.unique or job.notes.debounce
        if key and change.record(key) == job.row.id.encode():
            change.tx.delete(key)

    def replayed(self, change: Change, job: Entry, was: JobRow) -> None:
        if key := job.notes.unique:
            if (holder := change.record(key)) is None:
                change.tx.put(key, job.row.id.encode())
            elif not job.notes.after:  # a revived dependant must not undo its upstream's replay
                raise InvalidState(
                    f"job {job.row.id} is unique, and its twin {holder.decode()} has not ended"
                )

"""What stands between a claim and a start: expiry, unknown tasks, limits and past crashes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.features import unknown
from tarry._jobs.notes import Failure, Notes
from tarry._jobs.outcomes import MAX_CRASHES
from tarry._jobs.splitting import split_around_locks
from tarry._stores.contract import Claimed, State

# A job that has lost this many leases may be what kills its workers. Such jobs run one at a time
# on each worker, so that the next loss can be laid at one door.
LOSSES_BEFORE_TRIAL = 2
_WAIT_FOR_TRIAL = 1.0


class Admitted(NamedTuple):
    together: list[Claimed]
    alone: list[Claimed]
    on_trial: str | None
    locked: list[Claimed]  # not decided, because a caller's transaction holds something


def waits_for_process(engine: Engine, claimed: Sequence[Claimed]) -> dict[str, Claimed]:
    """The jobs to admit only once a process is free for them, since a rate counts real starts."""
    tasks = map(engine.runnable, {job.task for job in claimed})
    rated = {name: task for task in tasks if task and task.policy.rate for name in task.names}
    return {
        job.id: job
        for job in (claimed if rated else ())
        if (task := rated.get(job.task)) and (task.alone or Notes.load(job.notes).suspect)
    }


def admit(engine: Engine, claimed: Sequence[Claimed], token: str, may_try: bool = True) -> Admitted:
    """The jobs that may start. Plain ones cost no I/O; the rest are put where they belong."""
    together: list[Claimed] = []
    alone: list[Claimed] = []
    checked: list[Claimed] = []
    records: dict[str, list[str]] = {}
    tasks = {name: engine.runnable(name) for name in {job.task for job in claimed}}
    for job in claimed:
        task = tasks[job.task]
        notes = Notes.load(job.notes) if job.notes else None
        if task is None or task.guarded or (notes and _needs_check(notes)):
            checked.append(job)
            records[job.id] = notes.limits if notes else []
        elif task.alone or (notes and notes.suspect):
            alone.append(job)
        else:
            together.append(job)
    if not checked:
        return Admitted(together, alone, None, [])

    passed: dict[str, Entry] = {}

    def decide(some: Sequence[Claimed], change: Change) -> dict[str, Entry]:
        more, trial_is_free = {}, may_try and not any(j.notes.on_trial for j in passed.values())
        for claim in some:
            job = change.job(claim.id)
            if job and job.held_by(token) and _may_start(engine, change, job, trial_is_free):
                more[claim.id] = job
                trial_is_free = trial_is_free and not job.notes.on_trial
        return more

    def check(some: Sequence[Claimed]) -> None:
        ids, keys = [job.id for job in some], [key for job in some for key in records[job.id]]
        passed.update(engine.change(partial(decide, some), ids, keys, wait=False))

    locked = split_around_locks(checked, check).locked
    on_trial = None
    for job in checked:
        if entry := passed.get(job.id):
            job.notes = entry.row.notes
            (alone if entry.notes.suspect or engine.tasks[job.task].alone else together).append(job)
            on_trial = job.id if entry.notes.on_trial else on_trial
    order = {job.id: place for place, job in enumerate(claimed)}
    together.sort(key=lambda job: order[job.id])
    return Admitted(together, alone, on_trial, locked)


def _needs_check(notes: Notes) -> bool:
    expires = notes.expires_at is not None or notes.expires_in is not None
    return expires or notes.losses >= LOSSES_BEFORE_TRIAL or notes.parked is not None


def _may_start(engine: Engine, change: Change, job: Entry, trial_is_free: bool) -> bool:
    notes, task = job.notes, engine.runnable(job.row.task)
    deadline = lifecycle.deadline(job)
    if deadline is None and task and task.policy.expires is not None:  # sent by name
        deadline = job.row.enqueued_at + task.policy.expires
    if deadline is not None and change.now >= deadline:
        notes.reason = notes.reason or "it expired"
    if notes.reason:
        lifecycle.put_back(engine, change, job)
        return False
    if task is None:
        unknown.set_aside(engine, change, job)
        return False
    if notes.crashes >= MAX_CRASHES:
        failure = Failure("Crashed", f"its worker was lost {notes.losses} times while it ran")
        lifecycle.note_error(change, job, failure)
        lifecycle.end(engine, change, job, State.FAILED)
        return False
    on_trial = notes.losses >= LOSSES_BEFORE_TRIAL
    if on_trial and not trial_is_free:
        lifecycle.put_back(engine, change, job, _WAIT_FOR_TRIAL)
        return False
    if not all(feature.admit(change, job, task) for feature in engine.features):
        return False
    if on_trial:
        notes.on_trial, notes.suspect, notes.crash_group = True, True, 1
        change.save(job)
    return True

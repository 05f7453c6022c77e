"""The checks between a claim and a start: expiry, unknown tasks, limits and past crashes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tarry._jobs.features import groups, ordered, unknown_tasks
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.runtime.outcome import MAX_CRASHES
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature, Phase
from tarry._jobs.state.splitting import split_around_locks
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed, RecordLocked, State

# A job whose worker died twice may be the cause. Each worker runs only one such job at a time, so
# if it dies again we know which job to blame.
QUARANTINE_AFTER = 2
_WAIT_FOR_QUARANTINE = 1.0


class Admitted(NamedTuple):
    shared: list[Claimed]
    isolated: list[Claimed]
    quarantined: str | None
    locked: list[Claimed]  # not decided, because a user's transaction holds something


def needs_own_process(task: Definition, metadata: JobMetadata) -> bool:
    """A thread cannot be stopped, so a sync job with a timeout needs a process to kill."""
    return task.isolated or (metadata.timeout is not None and not task.is_async)


def runs_apart(task: Definition, metadata: JobMetadata) -> bool:
    return metadata.crash_suspect or needs_own_process(task, metadata)


def waits_for_process(engine: Engine, claimed: Sequence[Claimed]) -> dict[str, Claimed]:
    """Return the jobs that must not be admitted until a process is free for them."""
    tasks = map(engine.tasks.runnable, {job.task for job in claimed})
    late = {
        name: task
        for task in tasks
        if task and task.admitted_just_before_start
        for name in task.names
    }
    return {
        job.id: job
        for job in (claimed if late else ())
        if (task := late.get(job.task)) and runs_apart(task, JobMetadata.load(job.metadata))
    }


def admit(
    engine: Engine, claimed: Sequence[Claimed], token: str, may_quarantine: bool = True
) -> Admitted:
    """Return the jobs that may start. Requeue, block or end the others. Plain ones need no I/O."""
    shared: list[Claimed] = []
    isolated: list[Claimed] = []
    checked: list[Claimed] = []
    unread: set[str] = set()  # those of `checked` that the transaction need not read
    decoded = {data: JobMetadata.load(data) for data in {job.metadata for job in claimed} if data}
    tasks = {name: engine.tasks.runnable(name) for name in {job.task for job in claimed}}
    for job in claimed:
        task = tasks[job.task]
        metadata = decoded.get(job.metadata)
        if (
            task is None
            or task.checked_at_admission
            or (metadata and _needs_check(metadata))
            or (task.keyed and not (metadata and all(o in metadata.keyed for o in task.keyed)))
        ):
            checked.append(job)
        elif task.counted_at_admission:
            checked.append(job)
            # One that waited for a process may have been blocked by a try whose reply was lost.
            if not runs_apart(task, metadata or JobMetadata()):
                unread.add(job.id)
        elif task.isolated or (metadata and runs_apart(task, metadata)):
            isolated.append(job)
        else:
            shared.append(job)
    if not checked:
        return Admitted(shared, isolated, None, [])

    ordered.join_earlier_jobs(engine, checked)
    passed: dict[str, LoadedJob] = {}

    def decide(some: Sequence[Claimed], tx: JobTransaction) -> dict[str, LoadedJob]:
        more: dict[str, LoadedJob] = {}
        tx.known_payloads = {claim.id: claim.payload for claim in some}
        taken = any(job.metadata.quarantined for job in passed.values())
        quarantine_is_free = may_quarantine and not taken
        for claim in some:
            if tx.asked_for(claim.id):
                job = tx.job(claim.id)
            else:
                job = LoadedJob.unread(
                    claim, token, JobMetadata.load(claim.metadata), State.RUNNING
                )
            if job and job.held_by(token) and may_start(engine, tx, job, quarantine_is_free):
                more[claim.id] = job
                quarantine_is_free = quarantine_is_free and not job.metadata.quarantined
        return more

    def check(some: Sequence[Claimed]) -> None:
        ids = [job.id for job in some if job.id not in unread]
        distinct = [decoded[data] for data in {job.metadata for job in some} if data]
        keys = [key for one in distinct for key in engine.records_read(one, Phase.ADMIT)]
        passed.update(engine.transact(partial(decide, some), ids, keys, wait=False, payloads=False))

    locked = split_around_locks(checked, check).locked
    quarantined = None
    for job in checked:
        if loaded := passed.get(job.id):
            job.metadata = loaded.row.metadata
            if engine.tasks[job.task].item:
                try:
                    groups.gather(engine, job, token)
                except RecordLocked:
                    locked.append(job)
                    continue
            apart = runs_apart(engine.tasks[job.task], loaded.metadata)
            (isolated if apart else shared).append(job)
            quarantined = job.id if loaded.metadata.quarantined else quarantined
    order = {job.id: place for place, job in enumerate(claimed)}
    shared.sort(key=lambda job: order[job.id])
    return Admitted(shared, isolated, quarantined, locked)


def _needs_check(metadata: JobMetadata) -> bool:
    expires = metadata.expires_at is not None or metadata.expires_in is not None
    return (
        expires or metadata.lease_expirations >= QUARANTINE_AFTER or metadata.blocked_by is not None
    )


def may_start(engine: Engine, tx: JobTransaction, job: LoadedJob, quarantine_is_free: bool) -> bool:
    metadata, task = job.metadata, engine.tasks.runnable(job.row.task)
    expiry = lifecycle.expiry(job)
    if expiry is None and task and task.policy.expires is not None:  # sent by name
        expiry = job.row.enqueued_at + task.policy.expires
    if expiry is not None and tx.now >= expiry:
        metadata.reason = metadata.reason or "it expired"
    if metadata.reason:
        lifecycle.requeue(engine, tx, job)
        return False
    if task is None:
        unknown_tasks.block(engine, tx, job)
        return False
    if metadata.crashes >= MAX_CRASHES:
        failure = Failure(
            "Crashed", f"its worker was lost {metadata.lease_expirations} times while it ran"
        )
        lifecycle.add_error(tx, job, failure)
        lifecycle.finalize(engine, tx, job, State.FAILED)
        return False
    quarantined = metadata.lease_expirations >= QUARANTINE_AFTER
    if quarantined and not quarantine_is_free:
        lifecycle.requeue(engine, tx, job, _WAIT_FOR_QUARANTINE)
        return False
    for feature in engine.features_with(Feature.admit):
        if not feature.admit(tx, job, task):
            return False
    if quarantined:
        metadata.quarantined, metadata.crash_suspect, metadata.crash_group = True, True, 1
        tx.save(job)
    return True

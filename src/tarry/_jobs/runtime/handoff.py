"""Claiming a job in the transaction that makes it ready.

The next link of a chain, or the next job under a limit, then needs no poll, claim or admission of
its own. It is done only while the job's queue has no other ready job, so no job loses its turn.
"""

from collections import Counter
from dataclasses import dataclass, field

from tarry._jobs.runtime import admission
from tarry._jobs.runtime.admission import Admitted
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed, State


@dataclass
class Handoff:
    """A worker's offer to run `room` jobs of a queue under a new token."""

    queue: str
    room: int
    token: str
    taken: list[LoadedJob] = field(default_factory=list)  # set after the commit

    def admitted(self, engine: Engine) -> Admitted:
        admitted = Admitted([], [], None, [])
        for job in self.taken:
            row = job.row
            apart = admission.runs_apart(engine.tasks[row.task], job.metadata)
            (admitted.isolated if apart else admitted.shared).append(
                Claimed(row.id, row.task, row.attempt, row.payload, row.metadata, row.queue)
            )
        return admitted


def take(engine: Engine, tx: JobTransaction, offer: Handoff) -> list[LoadedJob]:
    """Claim and admit the first of the jobs that `tx` has made ready."""
    if offer.queue not in tx.raw.empty_queues:
        return []
    tx.place()
    tx.settle()
    ready = [job for job in (*tx.made_ready(), *_unblocked(tx)) if job.row.queue == offer.queue]
    ready.sort(key=lambda job: (-job.row.priority, job.row.queued_at))
    taken = []
    for job in ready[: offer.room]:
        if not _can_take(engine, tx, job):
            break
        if wait_queue := job.row.wait_queue:
            tx.unblock(wait_queue, -1)
            lifecycle.move(tx, job, State.READY)
        lifecycle.claim(tx, job, offer.token)
        if admission.may_start(engine, tx, job, quarantine_is_free=False):
            taken.append(job)
    return taken


def _unblocked(tx: JobTransaction) -> list[LoadedJob]:
    """The waiters that the store would make ready at the commit."""
    left, jobs = Counter(tx.raw.unblocks), []
    for row in tx.raw.waiters:
        if row.wait_queue and left[row.wait_queue] > 0 and (job := tx.job(row.id)):
            left[row.wait_queue] -= 1
            jobs.append(job)
    return jobs


def _can_take(engine: Engine, tx: JobTransaction, job: LoadedJob) -> bool:
    task = engine.tasks.runnable(job.row.task)
    if task is None or task.item or job.needs_newer_release or job.metadata.lease_expirations:
        return False
    if task.admitted_just_before_start and admission.runs_apart(task, job.metadata):
        return False
    # To read more, the whole transaction would have to run again.
    return all(map(tx.has_read, engine.records_read(job.metadata, Phase.ADMIT)))

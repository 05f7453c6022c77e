"""Counting a batch's members as they end, and starting its callbacks.

Callbacks are stored with the batch, as waiting jobs, so each exists exactly once.
"""

from collections.abc import Mapping, Sequence

import msgspec

from tarry._core.ids import highest, series
from tarry._errors import InvalidState
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.model.policy import KEEP_FAILED
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow, State, Store

WAIT_QUEUE = "batch"

_NOT_NEEDED = "no member of its batch failed"
_CONDITIONS = {
    "then": "every member has succeeded",
    "catch": "a member has failed",
    "always": "every member has ended",
}


class BatchMetadata(FeatureMetadata):
    member_of: str | None = msgspec.field(name="batch", default=None)
    callback_of: str | None = None


class BatchRecord(msgspec.Struct):
    first: str  # the id of the first member; the other ids follow it in order
    total: int
    ended: dict[State, int] = {}
    callbacks: dict[str, str] = {}  # by name, the ids of those that may still have to start


def record_key(batch_id: str) -> str:
    return f"batch/{batch_id}"


def read(store: Store, batch_id: str) -> BatchRecord | None:
    data = store.read([record_key(batch_id)]).get(record_key(batch_id))
    return None if data is None else msgspec.json.decode(data, type=BatchRecord)


def member_ids(store: Store, batch_id: str, limit: int, before: str | None) -> list[str]:
    """The highest ids below `before` among a batch's members."""
    batch = read(store, batch_id)
    return highest(batch.first, batch.total, limit, before) if batch else []


def update(engine: Engine, tx: JobTransaction, batch_id: str, batch: BatchRecord) -> None:
    """Store the counts, and start or cancel the callbacks that they decide."""
    done = sum(batch.ended.values()) == batch.total
    tx.save_record(record_key(batch_id), batch, tx.now + KEEP_FAILED if done else None)

    def take_callback(name: str) -> LoadedJob | None:
        return tx.job(batch.callbacks.pop(name)) if name in batch.callbacks else None

    def start(job: LoadedJob | None) -> None:
        if job and job.row.wait_queue == WAIT_QUEUE:
            lifecycle.end_wait(tx, job)
        elif job and job.metadata.revivable:
            lifecycle.replay(engine, tx, job)

    if batch.ended.get(State.FAILED):
        start(take_callback("catch"))
    if not done:
        return
    start(take_callback("always"))
    if unneeded := take_callback("catch"):
        lifecycle.cancel(engine, tx, unneeded, _NOT_NEEDED)
        unneeded.row.delete_at = tx.now
    if batch.ended.get(State.SUCCEEDED, 0) == batch.total:
        start(take_callback("then"))
    elif (then := batch.callbacks.get("then")) and (job := tx.job(then)) and job.row.wait_queue:
        job.metadata.revivable = True  # it stays listed, and runs if replays complete the batch
        lifecycle.cancel(engine, tx, job, "not every member of its batch succeeded")


def _refuse_early_callback(tx: JobTransaction, batch_id: str, was: JobRow) -> None:
    """A callback may be replayed only if its batch has called for it."""
    batch, metadata = (
        tx.load_record(record_key(batch_id), BatchRecord),
        JobMetadata.load(was.metadata),
    )
    refusal = f"job {was.id} is a callback of batch {batch_id}"
    if metadata.reason == _NOT_NEEDED:
        raise InvalidState(f"{refusal} for a failure, and {_NOT_NEEDED}")
    if batch is None and metadata.revivable:
        raise InvalidState(f"{refusal}, which did not succeed and has been pruned")
    for name, job_id in batch.callbacks.items() if batch else ():
        if batch and job_id == was.id:
            counts = f"{batch.ended.get(State.SUCCEEDED, 0):,} of {batch.total:,} have succeeded"
            advice = ". Replay the others, and it runs by itself" * metadata.revivable
            raise InvalidState(f"{refusal} that runs when {_CONDITIONS[name]}. {counts}{advice}")


def possible_callbacks(batch: BatchRecord) -> list[str]:
    """A batch's callbacks have the ids just before its first member."""
    return series(batch.first, 3, start=-3)


def _may_still_run(callback: LoadedJob) -> bool:
    state = callback.row.state
    return callback.metadata.revivable if state is State.CANCELLED else state is not State.SUCCEEDED


class Batches(JobFeature):
    wait_reasons: Mapping[str, str] = {WAIT_QUEUE: "its batch"}
    batched_fields = frozenset({"batch", "callback_of"})

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        batch_id = phase is Phase.FINISH and metadata.of(BatchMetadata).member_of
        return [record_key(batch_id)] if batch_id else []

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        self._count(tx, job, job.row.state, +1)

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        if batch_id := job.metadata.of(BatchMetadata).callback_of:
            _refuse_early_callback(tx, batch_id, was)
        self._count(tx, job, was.state, -1)

    def _count(self, tx: JobTransaction, job: LoadedJob, state: State, step: int) -> None:
        batch_id = job.metadata.of(BatchMetadata).member_of
        if batch_id and (batch := tx.load_record(record_key(batch_id), BatchRecord)):
            batch.ended[state] = batch.ended.get(state, 0) + step
            update(self._engine, tx, batch_id, batch)

    def pinned(self, jobs: Sequence[LoadedJob]) -> set[str]:
        """A callback may read the members' results, also when it runs after a replay."""
        store = self._engine.core.store
        members = {j.row.id: b for j in jobs if (b := j.metadata.of(BatchMetadata).member_of)}
        if not members:
            return set()
        stored = store.read(set(map(record_key, members.values()))).values()
        batches = [msgspec.json.decode(data, type=BatchRecord) for data in stored]
        rows = store.get([job_id for batch in batches for job_id in possible_callbacks(batch)])
        callbacks = filter(_may_still_run, map(LoadedJob, rows.values()))
        needed = {job.metadata.of(BatchMetadata).callback_of for job in callbacks}
        return {job_id for job_id, batch_id in members.items() if batch_id in needed}

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        batch_id = job.metadata.of(BatchMetadata).callback_of
        if job.row.wait_queue != WAIT_QUEUE or not batch_id:
            return None
        batch = tx.load_record(record_key(batch_id), BatchRecord)
        if batch is None or job.row.id not in batch.callbacks.values():
            lifecycle.cancel(self._engine, tx, job, "its batch has lost track of it")
            job.row.delete_at = max(job.row.delete_at, tx.now + KEEP_FAILED)  # to allow a replay
            return f"waited for batch {batch_id}, which no longer listed it"
        update(self._engine, tx, batch_id, batch)
        return None if job.row.wait_queue else f"still waited for batch {batch_id}"

"""Batches as users see them: many jobs that are counted together, with callbacks at the end."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from tarry._core.ids import new_id, series
from tarry._errors import InvalidArgument, JobNotFound
from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import Submission, add_job
from tarry._jobs.api.job import Job
from tarry._jobs.features.batches import WAIT_QUEUE, BatchMetadata, BatchRecord, record_key, update
from tarry._jobs.features.unique import Deduplication
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import State

_CANCEL_AT_ONCE = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchStatus:
    id: str
    total: int
    succeeded: int
    failed: int
    cancelled: int

    @property
    def pending(self) -> int:
        return self.total - self.succeeded - self.failed - self.cancelled

    @property
    def ended(self) -> bool:
        return not self.pending


class Batch:
    def __init__(self, engine: Engine, batch_id: str) -> None:
        self._engine = engine
        self.id = batch_id

    def _record(self) -> BatchRecord:
        key = record_key(self.id)
        data = self._engine.core.store.read([key]).get(key)
        if data is None:
            raise JobNotFound(f"no batch has the id {self.id!r}; it may have been pruned")
        return msgspec.json.decode(data, type=BatchRecord)

    def status(self) -> BatchStatus:
        batch = self._record()
        return BatchStatus(
            id=self.id,
            total=batch.total,
            succeeded=batch.ended.get(State.SUCCEEDED, 0),
            failed=batch.ended.get(State.FAILED, 0),
            cancelled=batch.ended.get(State.CANCELLED, 0),
        )

    async def astatus(self) -> BatchStatus:
        return await self._engine.core.offload(self.status)

    def jobs(self) -> list[Job[Any]]:
        """The members, in the order of their calls."""
        batch = self._record()
        return [Job(self._engine, job_id) for job_id in series(batch.first, batch.total)]

    async def ajobs(self) -> list[Job[Any]]:
        return await self._engine.core.offload(self.jobs)

    def cancel(self) -> int:
        """Cancel the members that have not ended, and return how many there were."""
        engine, ids = self._engine, [job.id for job in self.jobs()]

        def decide(some: list[str], tx: JobTransaction) -> int:
            jobs = filter(None, map(tx.job, some))
            return sum(lifecycle.cancel(engine, tx, job, "with its batch") for job in jobs)

        parts = (ids[i : i + _CANCEL_AT_ONCE] for i in range(0, len(ids), _CANCEL_AT_ONCE))
        return sum(engine.transact(partial(decide, p), p, [record_key(self.id)]) for p in parts)

    async def acancel(self) -> int:
        return await self._engine.core.offload(self.cancel)

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"


class BatchSubmission(Submission):
    def __init__(
        self,
        engine: Engine,
        calls: Iterable[Call[Any]],
        then: Call[Any] | None,
        catch: Call[Any] | None,
        always: Call[Any] | None,
        connection: object,
    ) -> None:
        callbacks = {"then": then, "catch": catch, "always": always}
        given = {name: call for name, call in callbacks.items() if call is not None}
        super().__init__(engine, [*given.values(), *calls], connection)
        self.plain = False
        self.batch = Batch(engine, new_id())
        self._callbacks = dict(zip(given, self.ids, strict=False))
        for call in self.calls:
            if call._task and call._task.settings(Deduplication):
                raise InvalidArgument(
                    f"{call._name} is unique or debounced, so a batch could not count its job"
                )
        if any(call._settings.after for call in given.values()):
            raise InvalidArgument("a batch's callback comes after the batch, so it takes no after=")

    def decide(self, tx: JobTransaction) -> list[Job[Any]]:
        batch_id, skip = self.batch.id, len(self._callbacks)
        members = self.ids[skip:]
        batch = BatchRecord(
            members[0] if members else batch_id, len(members), {}, dict(self._callbacks)
        )
        tx.save_record(record_key(batch_id), batch)

        def callback(job: LoadedJob) -> None:
            job.row.state, job.row.wait_queue = State.WAITING, WAIT_QUEUE
            job.metadata.of(BatchMetadata).callback_of = batch_id

        def member(job: LoadedJob) -> None:
            job.metadata.of(BatchMetadata).member_of = batch_id

        for place, (call, job_id) in enumerate(zip(self.calls, self.ids, strict=True)):
            add_job(self.engine, tx, call, job_id, callback if place < skip else member)
        update(self.engine, tx, batch_id, batch)
        return []

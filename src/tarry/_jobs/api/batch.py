"""Batches as users see them: many jobs that are counted together, with callbacks at the end."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tarry._core.checks import Duration
from tarry._core.ids import new_id, series
from tarry._errors import InvalidArgument, JobNotFound
from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import Submission, add_job
from tarry._jobs.api.job import Job, poll_pauses, result_or_error
from tarry._jobs.features import batches
from tarry._jobs.features.batches import WAIT_QUEUE, BatchMetadata, BatchRecord, record_key, update
from tarry._jobs.features.unique import Deduplication
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state import bulk, lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import not_found
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, State


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchStatus:
    """The counts of a batch's members at one moment. Callbacks are not counted.

    Attributes:
        id: The batch's id.
        total: The number of members.
        succeeded: How many have succeeded.
        failed: How many have failed for the last time.
        cancelled: How many were cancelled.
    """

    id: str
    total: int
    succeeded: int
    failed: int
    cancelled: int

    @property
    def pending(self) -> int:
        """The number of members that have not ended."""
        return self.total - self.succeeded - self.failed - self.cancelled

    @property
    def ended(self) -> bool:
        """Whether every member has ended."""
        return not self.pending


class Batch:
    """A handle on jobs that were enqueued together, from `App.batch` or `App.find_batch`.

    Its methods raise `JobNotFound` once the batch has been pruned, 30 days after it has ended.

    Attributes:
        id: The batch's id, which `App.find_batch` takes.
    """

    def __init__(self, engine: Engine, batch_id: str) -> None:
        self._engine = engine
        self.id = batch_id

    def _record(self) -> BatchRecord:
        if (batch := batches.read(self._engine.core.store, self.id)) is None:
            raise JobNotFound(f"no batch has the id {self.id!r}; it may have been pruned")
        return batch

    def status(self) -> BatchStatus:
        """Read how many members have succeeded, failed and been cancelled."""
        batch = self._record()
        return BatchStatus(
            id=self.id,
            total=batch.total,
            succeeded=batch.ended.get(State.SUCCEEDED, 0),
            failed=batch.ended.get(State.FAILED, 0),
            cancelled=batch.ended.get(State.CANCELLED, 0),
        )

    async def astatus(self) -> BatchStatus:
        """The async form of `status`."""
        return await self._engine.core.offload(self.status)

    def jobs(self) -> list[Job[Any]]:
        """Return a handle on each member, in the order of the calls."""
        batch = self._record()
        return [Job(self._engine, job_id) for job_id in series(batch.first, batch.total)]

    async def ajobs(self) -> list[Job[Any]]:
        """The async form of `jobs`."""
        return await self._engine.core.offload(self.jobs)

    def results(self, timeout: Duration | None = None) -> list[Any]:
        """Wait until every member has succeeded, and return the results in the order of the calls.

        Args:
            timeout: How long to wait. The default is for ever.

        Raises:
            JobFailed: A member has failed. It does not wait for the others.
            JobCancelled: A member was cancelled.
            ResultTimeout: The time ran out. The members go on.
            ResultNotStored: A member's result could not be stored.
            JobNotFound: A member has been pruned.
        """
        pauses = poll_pauses(f"batch {self.id}", timeout)
        while (results := self._results()) is None:
            time.sleep(next(pauses))
        return results

    async def aresults(self, timeout: Duration | None = None) -> list[Any]:
        """The async form of `results`."""
        import asyncio

        pauses = poll_pauses(f"batch {self.id}", timeout)
        while (results := await self._engine.core.offload(self._results)) is None:
            await asyncio.sleep(next(pauses))
        return results

    def _results(self) -> list[Any] | None:
        """Return None while there is still something to wait for."""
        status, results, pruned = self.status(), [], None
        if not (status.ended or status.failed or status.cancelled):
            return None
        for ids in self._pages_of_ids():
            rows = self._engine.core.store.get(ids)
            for job_id in ids:
                if job_id not in rows:
                    pruned = job_id
                elif rows[job_id].state in FINAL:
                    results.append(result_or_error(self._engine, rows[job_id]))
        if pruned:  # raised last, because a member's failure says more
            raise not_found(pruned)
        return results if len(results) == status.total else None  # a member may have been replayed

    def _pages_of_ids(self) -> Iterator[list[str]]:
        batch = self._record()
        for start in range(0, batch.total, bulk.PAGE):
            yield series(batch.first, min(bulk.PAGE, batch.total - start), start)

    def cancel(self) -> int:
        """Cancel the members that have not ended, and return how many there were."""
        engine, keys = self._engine, [record_key(self.id)]
        cancel = partial(lifecycle.cancel, engine, reason="with its batch")
        pages = self._pages_of_ids()
        return sum(bulk.change_jobs(engine, ids, cancel, lambda _: keys).changed for ids in pages)

    async def acancel(self) -> int:
        """The async form of `cancel`."""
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
            if call._settings.key:
                raise InvalidArgument(
                    "a call in a batch takes no key=, since it must make a new job"
                )
        if any(call._task and "o" in call._task.keyed for call in given.values()):
            raise InvalidArgument(
                "a batch's callback cannot be ordered, since it would hold up its key"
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

        @cache
        def as_member(stored: bytes) -> tuple[bytes, bool]:
            metadata = JobMetadata.load(stored)
            metadata.of(BatchMetadata).member_of = batch_id
            return metadata.encode()

        for place, (call, job_id) in enumerate(zip(self.calls, self.ids, strict=True)):
            if place < skip or not call._plain:
                add_job(self.engine, tx, call, job_id, callback if place < skip else member)
            else:
                row = call._job(job_id).row(tx.now)
                row.metadata, row.needs_hooks = as_member(row.metadata)
                tx.add_row(row)
        update(self.engine, tx, batch_id, batch)
        return []

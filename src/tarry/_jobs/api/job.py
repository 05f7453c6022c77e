"""A handle on one stored job."""

import time
from collections.abc import Iterator
from typing import Generic, TypeVar

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidState, JobCancelled, JobFailed, ResultTimeout
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import JobStatus, not_found, read_row, result_of, status_of
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, JobRow, State

R = TypeVar("R", covariant=True)


class Job(Generic[R]):
    """`duplicate` is true if the enqueue that returned this handle found the job already there."""

    __slots__ = ("_engine", "duplicate", "id")

    def __init__(self, engine: Engine, job_id: str, duplicate: bool = False) -> None:
        self._engine = engine
        self.id = job_id
        self.duplicate = duplicate

    def _row(self) -> JobRow:
        return read_row(self._engine, self.id)

    def _ensure_stored(self, tx: JobTransaction) -> None:
        """Make sure that the store has the job. Only one that is still at a broker needs this."""

    def _entry(self, tx: JobTransaction) -> LoadedJob:
        job = tx.job(self.id)
        if job is None:
            raise not_found(self.id)
        if job.needs_newer_release:
            raise InvalidState(f"job {self.id} needs a newer release of tarry: use that one")
        return job

    def status(self) -> JobStatus:
        return status_of(self._engine, self._row())

    async def astatus(self) -> JobStatus:
        return await self._engine.core.offload(self.status)

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job to end. Raises `JobFailed`, `JobCancelled` or `ResultTimeout`."""
        pauses = self._pauses(timeout)
        while (row := self._row()).state not in FINAL:
            time.sleep(next(pauses))
        return self._result(row)

    async def aresult(self, timeout: Duration | None = None) -> R:
        import asyncio

        pauses, offload = self._pauses(timeout), self._engine.core.offload
        while (row := await offload(self._row)).state not in FINAL:
            await asyncio.sleep(next(pauses))
        return await offload(self._result, row)

    def _pauses(self, timeout: Duration | None) -> Iterator[float]:
        start = time.monotonic()
        limit = float("inf") if timeout is None else checks.seconds(timeout, "timeout")

        def pauses() -> Iterator[float]:
            while (waited := time.monotonic() - start) < limit:
                yield min(0.002 + waited / 10, 0.5, limit - waited)
            raise ResultTimeout(f"job {self.id} has not ended after {limit:g} s")

        return pauses()

    def _result(self, row: JobRow) -> R:
        if row.state is State.FAILED:
            raise JobFailed(
                f"job {self.id} ({row.task}) failed: {JobMetadata.load(row.metadata).errors[-1]}"
            )
        if row.state is State.CANCELLED:
            reason = JobMetadata.load(row.metadata).reason
            raise JobCancelled(f"job {self.id} ({row.task}) was cancelled: {reason}")
        result: R = result_of(self._engine, row)
        return result

    def cancel(self) -> bool:
        """Make the job end as cancelled, interrupting it if it runs. False if it has ended."""
        engine = self._engine
        return engine.transact(
            lambda tx: lifecycle.cancel(engine, tx, self._entry(tx), "on request"),
            [self.id],
        )

    async def acancel(self) -> bool:
        return await self._engine.core.offload(self.cancel)

    def replay(self) -> None:
        """Run a job that has ended again, under the same id and with a fresh set of attempts."""

        def decide(tx: JobTransaction) -> None:
            job = self._entry(tx)
            if job.row.state not in FINAL:
                raise InvalidState(f"job {self.id} is {job.row.state}, so it cannot be replayed")
            lifecycle.replay(self._engine, tx, job)

        self._engine.transact(decide, [self.id])
        if self._engine.inline:
            self._engine.inline()

    async def areplay(self) -> None:
        await self._engine.core.offload(self.replay)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

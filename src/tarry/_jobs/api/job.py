"""A handle on one stored job."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import JobCancelled, JobFailed, ResultTimeout
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state import actions
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import JobStatus, not_found, read_row, result_of, status_of
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, JobRow, State

R = TypeVar("R", covariant=True)


def poll_pauses(subject: str, timeout: Duration | None) -> Iterator[float]:
    """Return the growing pauses between the reads of a wait. It raises when the time is over."""
    start = time.monotonic()
    limit = float("inf") if timeout is None else checks.seconds(timeout, "timeout")

    def pauses() -> Iterator[float]:
        while (waited := time.monotonic() - start) < limit:
            yield min(0.002 + waited / 10, 0.5, limit - waited)
        raise ResultTimeout(f"{subject} has not ended after {limit:g} s")

    return pauses()


def result_or_error(engine: Engine, row: JobRow) -> Any:
    """Return the result of a job that has ended, or raise if it did not succeed."""
    if row.state is State.FAILED:
        error = JobMetadata.load(row.metadata).errors[-1]
        raise JobFailed(f"job {row.id} ({row.task}) failed: {error}")
    if row.state is State.CANCELLED:
        reason = JobMetadata.load(row.metadata).reason
        raise JobCancelled(f"job {row.id} ({row.task}) was cancelled: {reason}")
    return result_of(engine, row)


class Job(Generic[R]):
    """A handle on one job, from `Task.enqueue` or `App.job`. Each method asks the store.

    Its methods raise `JobNotFound` once the job has been pruned, and `StoreUnavailable` if the
    store does not answer. Two handles on the same job are equal.

    Attributes:
        id: The job's id. Keep it to find the job again with `App.job`.
        duplicate: Whether the enqueue that returned this handle found the job already stored.

    Example:
        job = export.enqueue("north")
        job.status().state
        job.result(timeout=30)
    """

    __slots__ = ("_engine", "duplicate", "id")

    def __init__(self, engine: Engine, job_id: str, duplicate: bool = False) -> None:
        self._engine = engine
        self.id = job_id
        self.duplicate = duplicate

    def _row(self, payload: bool = True) -> JobRow:
        return read_row(self._engine, self.id, payload)

    def _ensure_stored(self, tx: JobTransaction) -> None:
        """Make sure that the store has the job. Only one that is still at a broker needs this."""

    def _load(self, tx: JobTransaction) -> LoadedJob:
        job = tx.job(self.id)
        if job is None:
            raise not_found(self.id)
        return job

    def status(self) -> JobStatus:
        """Read the job's state, progress, result and errors."""
        return status_of(self._engine, self._row())

    async def astatus(self) -> JobStatus:
        """The async form of `status`."""
        return await self._engine.core.offload(self.status)

    def result(self, timeout: Duration | None = None) -> R:
        """Wait until the job has ended, and return what its function returned.

        Args:
            timeout: How long to wait. The default is for ever.

        Raises:
            JobFailed: The job has failed for the last time. The message has its last error.
            JobCancelled: The job was cancelled, or has expired.
            ResultTimeout: The time ran out. The job goes on.
            ResultNotStored: The job succeeded, but its result could not be stored.
        """
        pauses = poll_pauses(f"job {self.id}", timeout)
        while (row := self._row(payload=False)).state not in FINAL:
            time.sleep(next(pauses))
        result: R = result_or_error(self._engine, row)
        return result

    async def aresult(self, timeout: Duration | None = None) -> R:
        """The async form of `result`."""
        import asyncio

        pauses, offload = poll_pauses(f"job {self.id}", timeout), self._engine.core.offload
        while (row := await offload(self._row, payload=False)).state not in FINAL:
            await asyncio.sleep(next(pauses))
        result: R = await offload(result_or_error, self._engine, row)
        return result

    def cancel(self, *, kill: bool = False) -> bool:
        """Make the job end as cancelled. Return False if it had already ended.

        A running async job is interrupted, and a job that has its own process is killed. Other
        sync code goes on until it returns, and can check `Run.cancelled`.

        Args:
            kill: Also stop sync code that shares its process. If it has not returned after a
                second, `tarry worker` kills that process. The other jobs there start again and
                lose no attempt.
        """
        engine = self._engine
        return engine.transact(
            lambda tx: actions.cancel(engine, tx, self._load(tx), kill), [self.id]
        )

    async def acancel(self, *, kill: bool = False) -> bool:
        """The async form of `cancel`."""
        return await self._engine.core.offload(self.cancel, kill=kill)

    def replay(self) -> None:
        """Run a job that has ended again, under the same id and with a new set of attempts.

        Raises:
            InvalidState: The job has not ended, another job holds its unique key, or one of the
                jobs that it comes after has failed.
        """
        self._make_ready(lambda tx: actions.replay(self._engine, tx, self._load(tx)))

    async def areplay(self) -> None:
        """The async form of `replay`."""
        await self._engine.core.offload(self.replay)

    def run_now(self) -> None:
        """End the job's delay, or its wait for a retry. Limits and pauses still apply.

        Raises:
            InvalidState: The job is neither scheduled nor ready.
        """
        self._make_ready(lambda tx: actions.run_now(tx, self._load(tx)))

    async def arun_now(self) -> None:
        """The async form of `run_now`."""
        await self._engine.core.offload(self.run_now)

    def _make_ready(self, decide: Callable[[JobTransaction], object]) -> None:
        self._engine.transact(decide, [self.id])
        if self._engine.inline:
            self._engine.inline()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

"""A handle on one stored job."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import JobCancelled, JobFailed, ResultTimeout
from tarry._jobs.api.blockers import Blocker, blockers_of
from tarry._jobs.api.log_lines import LogLine, lines_of
from tarry._jobs.api.timeline import StepStatus, steps_of
from tarry._jobs.features import file_refs, ordered
from tarry._jobs.features.workflows import signals, values, waiting
from tarry._jobs.features.workflows.replay import replay_from
from tarry._jobs.state import actions, simulated_transaction
from tarry._jobs.state.commit import acommit_in_user_transaction, commit_in_user_transaction
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import (
    JobStatus,
    not_found,
    problem_of,
    read_row,
    result_of,
    status_of,
)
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
        raise JobFailed(problem_of(row))
    if row.state is State.CANCELLED:
        raise JobCancelled(problem_of(row))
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
        was_unfinished = engine.transact(
            lambda tx: actions.cancel(engine, tx, self._load(tx), kill), [self.id]
        )
        if engine.inline:  # for its undos and callbacks
            engine.inline()
        return was_unfinished

    async def acancel(self, *, kill: bool = False) -> bool:
        """The async form of `cancel`."""
        return await self._engine.core.offload(self.cancel, kill=kill)

    def replay(self, *, from_step: str | None = None) -> None:
        """Run a job that has ended again, under the same id and with a new set of attempts.

        A job that succeeded starts afresh. Any other keeps its steps, up to the first that was
        undone, and replays its failed children.

        Args:
            from_step: Keep only the steps before this one. It and the later ones are first
                undone, if they have an undo.

        Raises:
            InvalidState: The job has not ended, its undos have not ended, another job holds its
                unique key, one of the jobs that it comes after has failed, or it is a callback
                that its batch has not called for.
            InvalidArgument: The job has no step with the name `from_step`.
        """
        self._make_ready(lambda tx: replay_from(self._engine, tx, self._load(tx), from_step))

    async def areplay(self, *, from_step: str | None = None) -> None:
        """The async form of `replay`."""
        await self._engine.core.offload(self.replay, from_step=from_step)

    def steps(self) -> list[StepStatus]:
        """Read the job's steps, in the order in which they began.

        A step that is still running is listed once it has run for about 0.2 s.
        """
        return steps_of(self._engine, self._row(payload=False))

    async def asteps(self) -> list[StepStatus]:
        """The async form of `steps`."""
        return await self._engine.core.offload(self.steps)

    def logs(self) -> list[LogLine]:
        """Read what the job has written through `logging`, in all its attempts, oldest first.

        A line is stored within about half a second. The log is complete once the job has ended.
        Of a log over 256 KiB only the end is kept, after a line that says so.

        Raises:
            DecryptionFailed: The lines are encrypted with a key that this app lacks.
        """
        return lines_of(self._engine, self._row(payload=False))

    async def alogs(self) -> list[LogLine]:
        """The async form of `logs`."""
        return await self._engine.core.offload(self.logs)

    def blockers(self) -> list[Blocker]:
        """Read what the job waits for, by name. The list is empty if nothing holds it up.

        Example:
            for blocker in job.blockers():
                print(blocker.description, blocker.job_ids)
        """
        return blockers_of(self._engine, self._row(payload=False))

    async def ablockers(self) -> list[Blocker]:
        """The async form of `blockers`."""
        return await self._engine.core.offload(self.blockers)

    def signal(
        self, name: str, value: object = None, *, id: str | None = None, connection: object = None
    ) -> bool:
        """Send a value to the job's `Run.receive`. It is kept if the job does not wait for it yet.

        Args:
            name: The signal's name.
            value: Anything that an argument may be.
            id: Your own id for this signal, such as a webhook's. For 30 days, the job drops
                another signal with the same id.
            connection: Store the signal in this open transaction on the store's database.

        Returns:
            False if the signal was dropped as a repeat.

        Raises:
            InvalidState: The job has ended.
            InvalidArgument: The value cannot be stored.
            TooLarge: The job has 10,000 signals that it has not received.

        Example:
            app.job(key="order:17").signal("approval", True)
        """
        engine = self._engine
        decide, records = self._sending(name, value, id)
        if connection is None and engine.open_transaction:
            connection = engine.open_transaction()
        if connection is None:
            is_new = engine.transact(decide, [self.id], records, payloads=False)
            if engine.inline:
                engine.inline()
            return is_new
        if simulated := simulated_transaction.find(engine, connection):
            return simulated.apply(connection, decide, [self.id], records)
        return commit_in_user_transaction(engine.core.store, connection, decide, [self.id], records)

    async def asignal(
        self, name: str, value: object = None, *, id: str | None = None, connection: object = None
    ) -> bool:
        """The async form of `signal`. It takes an async connection."""
        core = self._engine.core
        if connection is None:
            return await core.offload(self.signal, name, value, id=id)
        decide, records = self._sending(name, value, id)
        return await acommit_in_user_transaction(core.store, connection, decide, [self.id], records)

    def _sending(
        self, name: str, value: object, signal_id: str | None
    ) -> tuple[Callable[[JobTransaction], bool], list[str]]:
        """The transaction that sends a signal, and the records that it reads."""
        core, name = self._engine.core, checks.name(name, "a signal's name")
        signal_id = None if signal_id is None else checks.name(signal_id, "a signal's id")
        data = values.encode_signal(core, name, value)
        sealed, files = core.cipher.seal(data), file_refs.mentioned(data)

        def decide(tx: JobTransaction) -> bool:
            actions.check_release(job := self._load(tx))
            if is_new := signals.put(tx, job, name, sealed, files, signal_id):
                waiting.on_signal(tx, job, name)
            return is_new

        ids = [] if signal_id is None else [signals.id_key(self.id, signal_id)]
        return decide, [*ids, *map(file_refs.record_key, files)]

    def run_now(self) -> None:
        """End the job's delay, its sleep, or its wait for a retry. Limits and pauses still apply.

        Raises:
            InvalidState: The job is neither scheduled nor ready.
        """
        self._make_ready(lambda tx: actions.run_now(tx, self._load(tx)))

    async def arun_now(self) -> None:
        """The async form of `run_now`."""
        await self._engine.core.offload(self.run_now)

    def skip(self) -> None:
        """Let the later jobs of this job's order key run. The job itself stays failed.

        Raises:
            InvalidState: It is not a failed job of a task with `Order(on_failure="hold")`.
        """
        self._make_ready(lambda tx: ordered.skip(tx, self._load(tx)))

    async def askip(self) -> None:
        """The async form of `skip`."""
        await self._engine.core.offload(self.skip)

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

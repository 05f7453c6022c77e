"""One attempt at a job, as the job itself sees it."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from tarry._core import checks
from tarry._errors import InvalidArgument, InvalidState, LeaseLost
from tarry._jobs.api.batch import Batch
from tarry._jobs.api.steps.methods import WorkflowMethods
from tarry._jobs.features import deferred_hooks, file_refs
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.features.upstream import UpstreamMetadata
from tarry._jobs.features.workflows import storage
from tarry._jobs.model.current import CURRENT_RUN
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata, ProgressReport
from tarry._jobs.state import lifecycle
from tarry._jobs.state.commit import acommit_in_user_transaction, commit_in_user_transaction
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import not_found, result_of
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed, State

log = logging.getLogger("tarry")

CURRENT: ContextVar["Run"] = CURRENT_RUN
_NO_METADATA = JobMetadata()


def current() -> "Run":
    """Return the `Run` of the job that the calling code is part of.

    Raises:
        InvalidState: The code is not inside a job, for example in a direct call of a task.

    Example:
        tarry.current().progress(40, 100, "Rendering")
    """
    try:
        return CURRENT.get()
    except LookupError:
        raise InvalidState(
            "tarry.current() was called outside a job. To run a task as a job in a test, "
            "use tarry.testing"
        ) from None


class Run(WorkflowMethods):
    """One attempt at a job, as the job's own code sees it. `tarry.current()` returns it."""

    _upstream: list[Any] | None = None

    def __init__(
        self,
        engine: Engine,
        job: Claimed,
        token: str,
        report: Callable[["Run", ProgressReport], None],
    ) -> None:
        self._engine, self._job, self._token, self._report = engine, job, token, report
        self._task = engine.tasks[job.task]
        self._metadata = JobMetadata.load(job.metadata) if job.metadata else _NO_METADATA

    @property
    def id(self) -> str:
        """The job's id. It is the same for every attempt."""
        return self._job.id

    @property
    def task(self) -> str:
        """The current name of the job's task."""
        return self._task.name

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        return self._job.attempt

    @property
    def is_last_attempt(self) -> bool:
        """Whether an error in this attempt fails the job, because no attempts are left."""
        return self._job.attempt >= (self._metadata.attempts or self._task.policy.attempts)

    @property
    def _timeout(self) -> float | None:
        return self._metadata.timeout or self._task.policy.timeout

    def _retry_in(self, asked: float | None = None) -> float | None:
        return self._task.policy.retry_job_in(self.attempt, self._metadata, asked)

    @property
    def cancelled(self) -> bool:
        """Whether this run should stop, because the job was cancelled or another worker has it."""
        self._saw_cancel = self._cancelled
        return self._saw_cancel

    @property
    def tick(self) -> datetime | None:
        """The time for which a schedule made this job, or None if no schedule did."""
        return None if self._metadata.tick is None else checks.moment(self._metadata.tick)

    @property
    def batch(self) -> Batch | None:
        """The batch that this job is a member or a callback of, or None."""
        own = self._metadata.of(BatchMetadata)
        batch_id = own.member_of or own.callback_of
        return Batch(self._engine, batch_id) if batch_id else None

    @property
    def upstream(self) -> list[Any]:
        """The results of the jobs in `after`, in that order. The first use reads the store.

        Raises:
            InvalidState: One of them has been replayed, and has not succeeded again.
            ResultNotStored: The result of one of them could not be stored.
        """
        if self._upstream is None:
            after = self._metadata.of(UpstreamMetadata).after
            rows = self._engine.core.store.get(after) if after else {}
            for job_id in after:
                if job_id not in rows:
                    raise not_found(job_id)
                if (state := rows[job_id].state) is not State.SUCCEEDED:
                    raise InvalidState(f"upstream job {job_id} was replayed and is now {state}")
            self._upstream = [result_of(self._engine, rows[job_id]) for job_id in after]
        return self._upstream

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report how far the job is. It never waits for the store, so call it as often as you like.

        Args:
            done: How much work is done, in any unit.
            total: How much work there is in all, if that is known.
            message: A short text for the user. It is cut at 1,000 characters.

        Raises:
            InvalidArgument: `done` or `total` is not a number from 0.
        """
        self._check_open()
        for name, number in (("done", done), ("total", total or 0)):
            if not isinstance(number, int | float) or not 0 <= number < 2**63:
                raise InvalidArgument(
                    f"progress(): {name!r} must be a number from 0, got {number!r}"
                )
        self._report(
            self, (_plain(done), total and _plain(total), checks.printable(str(message)[:1000]))
        )

    async def aprogress(self, done: float, total: float | None = None, message: str = "") -> None:
        """The async form of `progress`."""
        self.progress(done, total, message)

    def complete(self, *, connection: object, result: object = None) -> None:
        """Finish the job inside your own transaction, so its database effects happen exactly once.

        The job has succeeded once you commit. Without a commit, the attempt has failed.

        Args:
            connection: A connection or session with an open transaction on the store's database.
            result: The job's result. What the function returns afterwards is ignored.

        Raises:
            LeaseLost: The job was cancelled, or another worker has it. Roll back.
            ConfigError: The connection is to another database.
        """
        commit_in_user_transaction(
            self._engine.core.store, connection, self._completion(result), [self.id]
        )
        self._completed = True

    async def acomplete(self, *, connection: object, result: object = None) -> None:
        """The async form of `complete`, for an async connection."""
        await acommit_in_user_transaction(
            self._engine.core.store, connection, self._completion(result), [self.id]
        )
        self._completed = True

    def _completion(self, result: object) -> Callable[[JobTransaction], None]:
        self._check_open()
        data, problem = (b"null", None) if result is None else self._encode_result(result)

        def decide(tx: JobTransaction) -> None:
            job = self._own(tx)
            if job.metadata.reason:
                raise LeaseLost(f"job {self.id} was cancelled, so it cannot complete")
            file_refs.attach(tx, job, file_refs.mentioned(data))
            job.row.result, job.metadata.result_error = self._engine.core.cipher.seal(data), problem
            lifecycle.set_final_state(self._engine, tx, job, State.SUCCEEDED)
            deferred_hooks.defer(tx, job)

        return decide

    def _encode_result(self, value: object) -> tuple[bytes, str | None]:
        """Return the value as JSON, or else null and the reason. The work is done either way."""
        task = self._task
        if task.policy.ignore_result:
            return b"null", None
        try:
            return task.signature.result.encode(value, task.result_label), None
        except Exception as error:
            problem = f"its result was not stored: {Failure.of(error, trace=False).message}"
            log.warning("%s %s succeeded, but %s", task.name, self.id, problem)
            return b"null", problem

    def _own(self, tx: JobTransaction) -> LoadedJob:
        job = tx.job(self.id)
        if job is None or not job.held_by(self._token):
            raise storage.lost(self.id)
        return job

    def __repr__(self) -> str:
        return f"<Run of {self.task} {self.id}, attempt {self.attempt}>"


def _plain(number: float) -> float:
    """Without a subclass, such as NumPy's, which could not be stored."""
    return int(number) if isinstance(number, int) else float(number)

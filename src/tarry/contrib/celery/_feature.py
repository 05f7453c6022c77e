"""The hooks through which the jobs of Celery tasks keep their results up to date."""

from collections import Counter

import msgspec

from tarry._core.ids import new_id
from tarry._jobs.features.callbacks import CallbackMetadata
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.lifecycle import NEVER
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow, NewJob, State
from tarry.contrib.celery import _writes
from tarry.contrib.celery._message import FOLLOW_UP_TASK, URGENT

_RUNS_REMEMBERED = 10_000


def is_celery_job(metadata: JobMetadata) -> bool:
    return metadata.of(CallbackMetadata).on_cancel == FOLLOW_UP_TASK


def task_key(metadata: JobMetadata) -> str:
    """The job's key, without the suffix of a task id that was used before."""
    key = metadata.key or ""
    return key[:-13] if key[-13:-12] == "#" else key


def is_replay(metadata: JobMetadata) -> bool:
    return metadata.expires_at == NEVER


def was_cut_off(failure: Failure) -> bool:
    """Whether the engine ended the run. An error that Celery has seen has a traceback."""
    return not failure.traceback and failure.type in ("Crashed", "TimeoutError")


class CeleryJobs(JobFeature):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.runs: Counter[str] = Counter()  # by task, for `inspect().stats()`
        self._counted: dict[tuple[str, str | None], None] = {}

    def on_attachment(self, tx: JobTransaction, job: LoadedJob, attachment: bytes) -> None:
        self._count(job.row)
        writes = _writes.decode(attachment)
        _writes.apply(self._engine, tx, writes)
        if retry := writes.next_attempt:
            new = JobMetadata.load(retry.metadata)
            job.row.payload, job.metadata.timeout = retry.payload, new.timeout
            if not is_replay(job.metadata):
                job.metadata.expires_at = new.expires_at

    def _count(self, row: JobRow) -> None:
        """A hook may run more than once for one run."""
        if (row.id, row.token) not in self._counted:
            if len(self._counted) >= _RUNS_REMEMBERED:
                self._counted = dict.fromkeys(list(self._counted)[_RUNS_REMEMBERED // 2 :])
            self._counted[row.id, row.token] = None
            self.runs[row.task] += 1

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        """Where Celery's tracer has not seen the end, a job of its own tells Celery of it."""
        row, metadata = job.row, job.metadata
        if row.state is State.SUCCEEDED or not is_celery_job(metadata):
            return
        if row.state is State.FAILED and not was_cut_off(metadata.errors[-1]):
            return
        if row.state is State.CANCELLED and row.task not in self._engine.tasks:
            return  # the engine enqueues the `on_cancel` of a job whose task it does not know
        payload = self._engine.core.cipher.seal(msgspec.json.encode({"args": {"job_id": row.id}}))
        follow_up = NewJob(new_id(), FOLLOW_UP_TASK, row.queue, URGENT, payload, min_format=2)
        tx.add(LoadedJob(follow_up.row(tx.now)))
        metadata.of(CallbackMetadata).callback_jobs.append(follow_up.id)  # which keeps this job

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        if is_celery_job(job.metadata):
            tx.delete(_writes.RESULTS + task_key(job.metadata))  # so the task is PENDING again

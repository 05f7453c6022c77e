"""A user's own name for a job: `using(key=)`.

While the job is stored, a record under its key holds its id and its task's name.
"""

from collections.abc import Mapping, Sequence

from tarry._errors import InvalidArgument, JobNotFound
from tarry._jobs.features.unique import Deduplication
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state import lifecycle
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Store

_PREFIX = "key/"


def record_key(key: str) -> str:
    return _PREFIX + key


def holder(job_id: str, task: str) -> bytes:
    """The value of a key's record."""
    return f"{job_id} {task}".encode()


def _parse(record: bytes) -> tuple[str, str]:
    job_id, _, task = record.decode().partition(" ")
    return job_id, task


def job_id(store: Store, key: str) -> str:
    if (record := store.read([_PREFIX + key]).get(_PREFIX + key)) is None:
        raise JobNotFound(f"no job has the key {key!r}; it may have been pruned")
    return _parse(record)[0]


class JobKeys(JobFeature):
    checked_records: Mapping[str, int] = {_PREFIX: 100}

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        metadata.key = settings.key
        if settings.key and task and task.settings(Deduplication):
            raise InvalidArgument(f"{task.name} is unique or debounced, so its calls take no key=")

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        at_enqueue = phase in (Phase.ENQUEUE, Phase.ENQUEUE_IN_USER_TRANSACTION)
        return [_PREFIX + metadata.key] if metadata.key and at_enqueue else []

    def find_duplicate(
        self, tx: JobTransaction, job: LoadedJob, task: Definition | None, settings: CallSettings
    ) -> str | None:
        if (key := job.metadata.key) is None:
            return None
        if (record := tx.record(_PREFIX + key)) is None:
            tx.put(_PREFIX + key, holder(job.row.id, job.row.task))
            return None
        holder_id, its_task = _parse(record)
        if its_task not in (task.names if task else [job.row.task]):
            raise InvalidArgument(
                f"the key {key!r} belongs to job {holder_id} of {its_task}, "
                f"so a job of {job.row.task} cannot have it"
            )
        return holder_id

    def pinned(self, jobs: Sequence[LoadedJob]) -> set[str]:
        """Users rely on the key for the whole of `keep`, even when the store wants room sooner."""
        keyed = [job for job in jobs if job.metadata.key]
        now = self._engine.core.store.now() if keyed else 0
        return {
            job.row.id
            for job in keyed
            if now < (job.row.finished_at or 0) + lifecycle.keep_for(self._engine, job)
        }

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        if job.metadata.key:
            tx.delete(_PREFIX + job.metadata.key)

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        record = tx.record(key)
        if record is None or tx.job(_parse(record)[0]):
            return None
        tx.delete(key)
        return f"job {_parse(record)[0]} was gone, but its key was still taken"

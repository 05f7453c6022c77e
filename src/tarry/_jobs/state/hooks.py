"""The hooks through which a feature takes part in the life of a job."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow


class Phase(Enum):
    """The transactions whose reads a feature can name in advance."""

    ENQUEUE = auto()
    ENQUEUE_IN_USER_TRANSACTION = auto()
    ADMIT = auto()
    FINISH = auto()


class Feature:
    """The base of every feature. A subclass overrides the hooks that it needs.

    A hook that takes a `JobTransaction` may run more than once, and must do no I/O. It also runs
    in processes that know no task, such as `tarry cancel --url`, so what it needs must be in the
    job's metadata.
    """

    options: frozenset[str] = frozenset()  # the task options that `configure` reads
    # For `JobStatus.reason`: what jobs wait for, by the first part of their wait queue's name.
    wait_reasons: Mapping[str, str] = {}
    # The key prefixes that `repair_record` checks, and how many records of each in one pass.
    checked_records: Mapping[str, int] = {}
    # The stored names of its metadata fields that let a success stay on the batched path. There,
    # `on_release` and `on_end` get a `LoadedJob.unread`, which they must not change.
    batched_fields: frozenset[str] = frozenset()

    # Declaring a task and enqueueing a job

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        """Check this feature's options of a new task, and keep them with `task.add_settings`."""

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        """Write this feature's fields for a new call. It is not called for a plain call."""

    def min_format(self, task: Definition, metadata: JobMetadata) -> int:
        """Return the oldest store format whose workers run this call correctly."""
        return 1

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        """Name the records that the hooks will read for this job. That saves a round trip."""
        return []

    def jobs_read(self, metadata: JobMetadata) -> list[str]:
        """Name the other jobs that the hooks will read when this job is enqueued."""
        return []

    def find_duplicate(
        self, tx: JobTransaction, job: LoadedJob, task: Definition | None, settings: CallSettings
    ) -> str | None:
        """Return the id of a stored job that stands for this new one, which is then dropped."""
        return None

    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        """A job with feature metadata has been added."""

    def wait_reason(self, row: JobRow, metadata: JobMetadata) -> str | None:
        """For `JobStatus.reason`, where `wait_reasons` would not say enough."""
        return None

    # Running it

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        """Decide whether a claimed job may start. To refuse, change its state and return False.

        Called if the task is `checked_at_admission` or `counted_at_admission`, or if the job was
        blocked earlier.
        """
        return True

    def on_unstarted(self, tx: JobTransaction, job: LoadedJob) -> None:
        """An admitted job goes back to its queue, and its code has not run."""

    def may_run_again(self, job: LoadedJob) -> bool:
        """A crash, a lost lease or a shutdown has cut the run off. Return False to fail the job."""
        return True

    def on_attachment(self, tx: JobTransaction, job: LoadedJob, attachment: bytes) -> None:
        """A run's outcome has brought data for a feature to store with it, so exactly once.

        It is not called if the job was cancelled. A success may bring a `LoadedJob.unread`.
        """

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        """The job stops running, or is cancelled before it runs. Free what it holds."""

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        """The job has reached a final state. For a success, only if its metadata `needs_hooks`."""

    def next_jobs(self, metadata: JobMetadata) -> list[str]:
        """Name jobs that this job's success may make ready. `tx.job_if_read` may then have them."""
        return []

    def next_wait_queues(self, metadata: JobMetadata) -> list[str]:
        """Name the wait queues from which this job's success may unblock one job each."""
        return []

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        """A job that had ended is ready again."""

    # Pruning it

    def pinned(self, jobs: Sequence[LoadedJob]) -> set[str]:
        """Return the ids of the jobs that must not be pruned yet. It may read the store."""
        return set()

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        """The job is about to be deleted."""

    # Commands and background work

    def on_load(self, for_worker: bool) -> None:
        """A command has imported the app. `for_worker` in a supervisor and in its children."""

    def worker_defaults(self) -> dict[str, Any]:
        """Fields of `WorkerSettings`, for those that the command line does not give."""
        return {}

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        """If this waiting job waits for no reason, correct that and say what was wrong."""
        return None

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        """If one of `checked_records` is wrong, correct it and say what was wrong."""
        return None

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        return []

    def has_drained(self, worker: WorkerInfo) -> bool:
        """For `--burst`. Return False while more jobs are about to become ready."""
        return True

    def close(self) -> None:
        """Release threads and connections, because the app is closing. It may be used again."""

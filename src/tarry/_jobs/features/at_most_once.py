"""`on_crash="fail"`: a job that was started and then cut off fails, and does not run again.

Its start is stored just before it happens, so a job that was only claimed can still be requeued.
"""

from collections.abc import Mapping
from typing import Any

from tarry._errors import InvalidArgument
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.transaction import JobTransaction, LoadedJob


class _FailsOnCrash:
    """The settings of such a task."""


class StartMetadata(FeatureMetadata):
    started_under: str | None = None  # the token of the claim whose run has started


class AtMostOnce(JobFeature):
    options = frozenset({"on_crash"})
    batched_fields = frozenset({"started_under"})  # it may stay: a replay gets another token

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        on_crash = options.get("on_crash", "retry")
        if on_crash not in ("retry", "fail"):
            raise InvalidArgument(f"on_crash must be 'retry' or 'fail', got {on_crash!r}")
        if on_crash == "fail":
            task.add_settings(_FailsOnCrash())
            task.isolated = True  # or another job's crash would fail it
            task.has_metadata = task.checked_at_admission = task.admitted_just_before_start = True

    def min_format(self, task: Definition, metadata: JobMetadata) -> int:
        return 2 if task.settings(_FailsOnCrash) else 1

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        if task.settings(_FailsOnCrash):
            job.metadata.of(StartMetadata).started_under = job.row.token
            tx.save(job)
        return True

    def may_run_again(self, job: LoadedJob) -> bool:
        return job.metadata.of(StartMetadata).started_under != job.row.token

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        job.metadata.of(StartMetadata).started_under = None

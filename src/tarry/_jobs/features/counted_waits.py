"""A base for features that block the jobs of a task, and count them in one record.

The record and the wait queue have one name: the feature's prefix and the task's name.
"""

import msgspec

from tarry._core.paging import records
from tarry._jobs.model.definition import Definition
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Store

UNBLOCK_AT_ONCE = 5000


class BlockedJobs(msgspec.Struct):
    jobs: int = 0
    next_probe: float = 0.0  # only for a breaker


def block(engine: Engine, tx: JobTransaction, job: LoadedJob, prefix: str) -> None:
    """Block a claimed job. It keeps its place in its queue and its attempts."""
    lifecycle.release_resources(engine, tx, job)
    key = prefix + job.row.task
    blocked = tx.load_record(key, BlockedJobs) or BlockedJobs()
    blocked.jobs += 1
    tx.save_record(key, blocked)
    lifecycle.block(tx, job, key)


def waiting(store: Store, prefix: str) -> dict[str, int]:
    return {
        record.key.removeprefix(prefix): msgspec.json.decode(record.value, type=BlockedJobs).jobs
        for record in records(store, prefix)
    }


class CountedWaits(JobFeature):
    prefix: str

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        self.on_release(tx, job)
        return True

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        key = job.metadata.blocked_by
        if key and key.startswith(self.prefix):
            count = (tx.load_record(key, BlockedJobs) or BlockedJobs()).jobs - 1
            tx.save_record(key, BlockedJobs(count) if count > 0 else None)
            job.metadata.blocked_by = None
            tx.save(job)

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        key = job.row.wait_queue or ""
        if key.startswith(self.prefix) and tx.record(key) is None:
            lifecycle.unblock(tx, job)
            return f"waited for {self.wait_reasons[self.prefix[:-1]]}, but nothing counted it"
        return None

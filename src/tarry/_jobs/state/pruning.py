"""Deleting jobs that have been kept long enough, and whatever belongs to them."""

from collections.abc import Iterable, Sequence

from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, FORMAT, JobRow

_BATCH = 2000
_LONGEST_POSTPONEMENT = 3600


def prune(engine: Engine) -> bool:
    """Prune a bounded number of jobs. Return whether there is more to do."""
    store = engine.core.store
    purged = store.purge(_BATCH, engine.max_finished)
    if not purged.needs_hooks:
        return purged.more
    rows = store.get(purged.needs_hooks, payloads=False).values()
    deleted = delete_unneeded(engine, rows, postpone=True)
    return bool(deleted) and purged.more


def delete_unneeded(engine: Engine, rows: Iterable[JobRow], *, postpone: bool = False) -> int:
    """Delete the final jobs that no feature has pinned, and return their number.

    A job that has changed since `rows` was read is left for a later call. With `postpone`, a pinned
    job gets a later time of pruning, so that it does not hide the jobs after it.
    """
    jobs = [LoadedJob(row) for row in rows if row.state in FINAL and row.min_format <= FORMAT]
    if not jobs:
        return 0
    pinned = set().union(*(feature.pinned(jobs) for feature in engine.features))

    def decide(tx: JobTransaction, part: Sequence[JobRow]) -> int:
        deleted = 0
        for before in part:
            job = tx.job(before.id)
            if job is None or not _is_unchanged(before, job.row):
                continue
            if before.id in pinned:
                age = tx.now - (job.row.finished_at or 0)
                job.row.delete_at = max(job.row.delete_at, tx.now) + min(
                    1 + age / 4, _LONGEST_POSTPONEMENT
                )
                tx.save(job)
            else:
                lifecycle.remove(engine, tx, job)
                deleted += 1
        return deleted

    chosen = [job.row for job in jobs if postpone or job.row.id not in pinned]
    return sum(engine.transact_each(chosen, decide, lambda row: [row.id], payloads=False).results)


def _is_unchanged(before: JobRow, now: JobRow) -> bool:
    # Not `==`, because `before` may have been read without its payload.
    return (before.state, before.due, before.metadata) == (now.state, now.due, now.metadata)

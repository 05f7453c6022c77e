"""Deleting jobs that have been kept long enough, and whatever belongs to them."""

from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._stores.contract import FINAL

_AT_ONCE = 2000
_LONGEST_REPRIEVE = 3600


def prune(engine: Engine) -> bool:
    """Prune a bounded amount, and say whether there is more to do."""
    store = engine.core.store
    purged = store.purge(_AT_ONCE, engine.max_finished)
    if not purged.watched:
        return purged.more
    seen = {job_id: Entry(row) for job_id, row in store.get(purged.watched).items()}
    pinned = set().union(*(feature.pinned(list(seen.values())) for feature in engine.features))

    def decide(change: Change) -> bool:
        removed = False
        for job_id, before in seen.items():
            job = change.job(job_id)
            if job is None or job.row != before.row or job.row.state not in FINAL:
                continue
            if job_id in pinned:
                age = change.now - (job.row.finished_at or 0)
                job.row.due = max(job.row.due, change.now) + min(1 + age / 4, _LONGEST_REPRIEVE)
                change.save(job)
            else:
                lifecycle.remove(engine, change, job)
                removed = True
        return removed

    return engine.change(decide, seen, skip_locked=True) and purged.more

"""Jobs that their task's breaker refuses wait, and keep their place and their attempts.

The breaker is entered where the job runs, so a closed breaker adds no work for the store. Workers
unblock one job when a probe is due, and all of them once the breaker has closed.
"""

from collections.abc import Mapping
from functools import partial

from tarry._core.paging import records
from tarry._guards import breaker_record
from tarry._guards.breaker_record import CHANNEL, BreakerRecord
from tarry._jobs.features import counted_waits
from tarry._jobs.features.counted_waits import UNBLOCK_AT_ONCE, BlockedJobs, CountedWaits
from tarry._jobs.model.definition import Definition
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Store

_PREFIX = "refused/"  # by task, so that a deploy which removes a task's breaker frees its jobs
_POLL = 1.0
_POLL_WITHOUT_BREAKERS = 10.0
_PROBE_START = 2.0  # how long an unblocked job gets to start its probe before another is unblocked


def block(
    engine: Engine, tx: JobTransaction, job: LoadedJob, breaker: str, delay: float | None
) -> None:
    """Block a running job that `breaker` has refused."""
    if job.metadata.reason or _load(tx, breaker).opened_at is None:
        # The job has been cancelled, or its process and the store disagree about the breaker.
        lifecycle.requeue(engine, tx, job, delay)
    else:
        counted_waits.block(engine, tx, job, _PREFIX)


def waiting(store: Store) -> dict[str, int]:
    """Return how many jobs wait, by the name of their task."""
    return counted_waits.waiting(store, _PREFIX)


def count_timeout(engine: Engine, tx: JobTransaction, job: LoadedJob) -> None:
    """A sync job is killed at its timeout, so it cannot tell its breaker itself."""
    task, error = engine.tasks.get(job.row.task), TimeoutError("the job was stopped")
    if task and not task.is_async and (breaker := task.policy.breaker) and breaker._counts(error):
        old, began = _load(tx, breaker.name), job.row.started_at or 0.0
        text = breaker_record.describe(error)
        new = old.after_failure(tx.now, breaker._settings, began, text)
        breaker_record.save(tx.raw, breaker.name, old, new)


def _load(tx: JobTransaction, breaker: str) -> BreakerRecord:
    tx.record(breaker_record.PREFIX + breaker)  # asks the transaction to read it
    return breaker_record.load(tx.raw, breaker)


class BreakerWaits(CountedWaits):
    prefix = _PREFIX
    wait_reasons: Mapping[str, str] = {"refused": "its breaker to close"}

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        used = any(task.policy.breaker for task in self._engine.tasks.values())
        step = partial(self._check_breakers, _POLL if used else _POLL_WITHOUT_BREAKERS)
        return [MaintenanceTask("refused jobs", step, CHANNEL if used else None)]

    def _check_breakers(self, pause: float) -> float:
        for record in records(self._engine.core.store, _PREFIX, values=False):
            if task := self._engine.tasks.get(record.key.removeprefix(_PREFIX)):
                breaker = task.policy.breaker
                keys = [record.key, *([breaker_record.PREFIX + breaker.name] if breaker else [])]
                wait = self._engine.transact(partial(_unblock, record.key, task), records=keys)
                pause = min(pause, wait)
        return pause


def _until_next_probe(blocked: BlockedJobs, now: float) -> float:
    wait = blocked.next_probe - now
    return 0 if wait > 2 * _PROBE_START else wait  # further ahead only if the clock stepped back


def _unblock(key: str, task: Definition, tx: JobTransaction) -> float:
    """Unblock as many jobs as the breaker would admit. Return the time until that may change."""
    blocked, breaker = tx.load_record(key, BlockedJobs), task.policy.breaker
    record = _load(tx, breaker.name) if breaker else BreakerRecord()
    if blocked is None:
        return _POLL
    if record.opened_at is None:
        tx.unblock(key, UNBLOCK_AT_ONCE)
    elif wait := max(record.blocked_for(tx.now), _until_next_probe(blocked, tx.now)):
        return wait
    else:
        tx.unblock(key, 1)
        tx.save_record(key, BlockedJobs(blocked.jobs, tx.now + _PROBE_START))
    return _POLL

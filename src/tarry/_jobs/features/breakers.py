"""Jobs that their task's breaker refuses wait at a gate, and keep their place and their attempts.

The breaker is entered where the job runs, so jobs cost the store nothing more while it is closed.
Workers let one job through the gate when a probe is due, and all of them once it has closed.
"""

from functools import partial

import msgspec

from tarry._core.paging import records
from tarry._guards import breaker_record
from tarry._guards.breaker_record import CHANNEL, BreakerRecord
from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Duty, Feature, WorkerInfo

_PREFIX = "refused/"  # by task, so that a deploy which drops a task's breaker frees its jobs
_WAKE_AT_ONCE = 5000
_POLL = 1.0
_POLL_WITHOUT_BREAKERS = 10.0
_PATIENCE = 2.0  # for a job that was woken to probe, before waking another


class _Refused(msgspec.Struct):
    jobs: int = 0
    next_probe: float = 0.0


def hold(engine: Engine, change: Change, job: Entry, breaker: str, delay: float | None) -> None:
    """Park a running job that `breaker` has refused."""
    if job.notes.reason or _load(change, breaker).opened_at is None:
        # Cancelled meanwhile, or refused by a process that knows better or worse than the store.
        lifecycle.put_back(engine, change, job, delay)
        return
    lifecycle.leave(engine, change, job)
    job.notes.parked = key = _PREFIX + job.row.task
    refused = change.load(key, _Refused) or _Refused()
    refused.jobs += 1
    change.store(key, refused)
    lifecycle.park(change, job, key)


def count_timeout(engine: Engine, change: Change, job: Entry) -> None:
    """A sync job is killed at its timeout, and so cannot tell its breaker itself."""
    task, error = engine.tasks.get(job.row.task), TimeoutError("the job was stopped")
    if task and not task.is_async and (breaker := task.policy.breaker) and breaker._counts(error):
        old, began = _load(change, breaker.name), job.row.started_at or 0.0
        text = breaker_record.describe(error)
        new = old.after_failure(change.now, breaker._settings, began, text)
        breaker_record.save(change.tx, breaker.name, old, new)


def _load(change: Change, breaker: str) -> BreakerRecord:
    change.record(breaker_record.PREFIX + breaker)  # asks the transaction to read it
    return breaker_record.load(change.tx, breaker)


class RefusedJobs(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def admit(self, change: Change, job: Entry, task: Definition) -> bool:
        self.leaving(change, job)
        return True

    def leaving(self, change: Change, job: Entry) -> None:
        key = job.notes.parked
        if key and key.startswith(_PREFIX):
            refused = change.load(key, _Refused) or _Refused()
            change.store(key, _Refused(refused.jobs - 1) if refused.jobs > 1 else None)
            job.notes.parked = None
            change.save(job)

    def repair(self, change: Change, job: Entry) -> str | None:
        key = job.row.gate or ""
        if key.startswith(_PREFIX) and change.record(key) is None:
            lifecycle.wake(change, job)
            return "waited for its breaker, but nothing counted it"
        return None

    def duties(self, worker: WorkerInfo) -> list[Duty]:
        used = any(task.policy.breaker for task in self._engine.tasks.values())
        pause = _POLL if used else _POLL_WITHOUT_BREAKERS
        return [Duty("refused jobs", partial(self._look, pause), CHANNEL if used else None)]

    def _look(self, pause: float) -> float:
        for record in records(self._engine.core.store, _PREFIX, values=False):
            if task := self._engine.tasks.get(record.key.removeprefix(_PREFIX)):
                breaker = task.policy.breaker
                keys = [record.key, *([breaker_record.PREFIX + breaker.name] if breaker else [])]
                wait = self._engine.change(partial(_wake, record.key, task), records=keys)
                pause = min(pause, wait)
        return pause


def _until_next_probe(refused: _Refused, now: float) -> float:
    wait = refused.next_probe - now
    return 0 if wait > 2 * _PATIENCE else wait  # further ahead only if the clock stepped back


def _wake(key: str, task: Definition, change: Change) -> float:
    """Wake as many jobs as the breaker would admit. Return the time until that may change."""
    refused, breaker = change.load(key, _Refused), task.policy.breaker
    record = _load(change, breaker.name) if breaker else BreakerRecord()
    if refused is None:
        return _POLL
    if record.opened_at is None:
        change.tx.wake(key, _WAKE_AT_ONCE)
    elif wait := max(record.blocked_for(change.now), _until_next_probe(refused, change.now)):
        return wait
    else:
        change.tx.wake(key, 1)
        change.store(key, _Refused(refused.jobs, change.now + _PATIENCE))
    return _POLL

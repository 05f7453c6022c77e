"""Jobs of a task that a worker doesn't know wait for one that does, as in a rolling deploy."""

import logging

import msgspec

from tarry._core.paging import records
from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Duty, Feature, WorkerInfo
from tarry._stores.contract import Store

log = logging.getLogger("tarry")

_PREFIX = "unknown/"
_WAKE_AT_ONCE = 5000


class _Waiting(msgspec.Struct):
    jobs: int = 0


def set_aside(engine: Engine, change: Change, job: Entry) -> None:
    lifecycle.leave(engine, change, job)
    job.notes.parked = key = _PREFIX + job.row.task
    _count(change, key, +1)
    lifecycle.park(change, job, key)


def waiting(store: Store) -> dict[str, int]:
    """How many jobs wait, by the name of their task."""
    return {
        record.key.removeprefix(_PREFIX): msgspec.json.decode(record.value, type=_Waiting).jobs
        for record in records(store, _PREFIX)
    }


def _count(change: Change, key: str, step: int) -> None:
    count = change.load(key, _Waiting) or _Waiting()
    count.jobs += step
    change.store(key, count if count.jobs > 0 else None)


class UnknownTasks(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._warned: set[str] = set()

    def admit(self, change: Change, job: Entry, task: Definition) -> bool:
        self.leaving(change, job)
        return True

    def leaving(self, change: Change, job: Entry) -> None:
        if job.notes.parked and job.notes.parked.startswith(_PREFIX):
            _count(change, job.notes.parked, -1)
            job.notes.parked = None
            change.save(job)

    def repair(self, change: Change, job: Entry) -> str | None:
        key = job.row.gate or ""
        if key.startswith(_PREFIX) and change.record(key) is None:
            lifecycle.wake(change, job)
            return "waited for a worker that knows its task, but nothing counted it"
        return None

    def has_drained(self, worker: WorkerInfo) -> bool:
        return not any(map(self._engine.runnable, waiting(self._engine.core.store)))

    def duties(self, worker: WorkerInfo) -> list[Duty]:
        return [Duty("unknown tasks", self._wake_known)]

    def _wake_known(self) -> float:
        names = waiting(self._engine.core.store).keys()
        known = set(filter(self._engine.runnable, names))
        for name in names - known - self._warned:
            log.warning("Jobs of %r wait for a worker that knows that task", name)
        self._warned = set(names)
        if known:
            gates = dict.fromkeys((_PREFIX + name for name in known), _WAKE_AT_ONCE)
            self._engine.change(lambda change: change.tx.wakes.update(gates))
        return 1.0

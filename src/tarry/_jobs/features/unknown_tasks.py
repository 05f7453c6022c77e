"""If a worker lacks a job's task, as in a rolling deploy, the job waits for one that has it."""

import logging
from collections.abc import Mapping

from tarry._jobs.features import counted_waits
from tarry._jobs.features.counted_waits import UNBLOCK_AT_ONCE, CountedWaits
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Store

log = logging.getLogger("tarry")

_PREFIX = "unknown/"


def block(engine: Engine, tx: JobTransaction, job: LoadedJob) -> None:
    counted_waits.block(engine, tx, job, _PREFIX)


def waiting(store: Store) -> dict[str, int]:
    """Return how many jobs wait, by the name of their task."""
    return counted_waits.waiting(store, _PREFIX)


class UnknownTasks(CountedWaits):
    prefix = _PREFIX
    wait_reasons: Mapping[str, str] = {"unknown": "a worker that knows this task"}

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._warned: set[str] = set()

    def has_drained(self, worker: WorkerInfo) -> bool:
        return not any(map(self._engine.tasks.runnable, waiting(self._engine.core.store)))

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        return [MaintenanceTask("unknown tasks", self._unblock_known)]

    def _unblock_known(self) -> float:
        names = waiting(self._engine.core.store).keys()
        known = set(filter(self._engine.tasks.runnable, names))
        for name in names - known - self._warned:
            log.warning("Jobs of %r wait for a worker that knows that task", name)
        self._warned = set(names)
        if known:
            counts = dict.fromkeys((_PREFIX + name for name in known), UNBLOCK_AT_ONCE)
            self._engine.transact(lambda tx: tx.raw.unblocks.update(counts))
        return 1.0

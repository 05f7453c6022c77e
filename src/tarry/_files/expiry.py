"""Correcting the timers that delete files, after the store's clock has stepped back."""

from functools import partial

from tarry._jobs.features.file_refs import TIMER
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.timers import set_timer, timer_key
from tarry._jobs.state.transaction import JobTransaction

UNUSED_FOR = 24 * 3600  # a file that no job refers to is deleted after this long
ERASE_TIMER = "erase"
_CHECK_EVERY = 60.0
_BATCH_SIZE = 500


class FileExpiry(Feature):
    """No file's timer is set more than a day ahead. A later one is moved to a day from now."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        return [MaintenanceTask("file expiry", self._move_late_timers)]

    def _move_late_timers(self) -> float:
        store = self._engine.core.store
        # Timers sort by time, so this scan normally finds nothing.
        after = timer_key(TIMER, "", store.now() + UNUSED_FOR + _CHECK_EVERY)
        prefix = after[: after.index("/") + 1]
        while page := store.scan(prefix, _BATCH_SIZE, after, values=False):
            if keys := [it.key for it in page if it.key.split("/")[2] in (TIMER, ERASE_TIMER)]:
                self._engine.transact(partial(_move, keys))
            after = page[-1].key
        return _CHECK_EVERY


def _move(keys: list[str], tx: JobTransaction) -> None:
    for key in keys:
        _, _, kind, subject = key.split("/", 3)
        tx.delete(key)
        set_timer(tx, kind, subject, tx.now + UNUSED_FOR)

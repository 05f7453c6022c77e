"""Pruning succeeded jobs before their `keep` has passed, when the store is nearly out of memory.

Finished jobs keep their arguments. Without this, a Redis server that was filled by a backlog would
stay full for a day after the workers had drained it.
"""

import logging
import math
from time import monotonic

from tarry._errors import TarryError
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.pruning import delete_unneeded
from tarry._stores.contract import FORMAT, JobRow, State
from tarry._stores.memory_limit import MemoryLimited

log = logging.getLogger("tarry")

# Shares of the memory limit. The cache stops below START_AT, so it never starts this by itself.
STOP_AT, START_AT, URGENT_AT = 0.75, 0.85, 0.95
# A job is kept for this many seconds after it succeeds, so that a caller can read its result.
MIN_AGE, URGENT_MIN_AGE = 60.0, 5.0

_CHECK_EVERY = 2.0
_LONGEST_PAUSE = 30.0
_LOG_EVERY = 60.0
_LAST_PASS_SECONDS = 2.0
# Pages start small and double, so that a few large jobs do not take many others with them.
_FIRST_PAGE, _LARGEST_PAGE = 8, 512


class EarlyPruning(JobFeature):
    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        store = self._engine.core.store
        if not isinstance(store, MemoryLimited):
            return []
        pruner = EarlyPruner(self._engine, store)
        return [MaintenanceTask("early pruning", pruner.step, close=pruner.last_pass)]


class EarlyPruner:
    """Makes passes over the succeeded jobs, one page in each step."""

    def __init__(self, engine: Engine, store: MemoryLimited) -> None:
        self._engine, self._store = engine, store
        self._min_age = MIN_AGE
        self._page = 0  # the size of the next page, or 0 between passes
        self._kept = 0  # the jobs that this pass has looked at and left
        self._pause = 0.0
        self._logged_at = -math.inf

    def step(self) -> float:
        """Return the seconds until the next step."""
        used = self._store.memory_used()
        if used >= URGENT_AT:
            self._min_age = min(self._min_age, URGENT_MIN_AGE)
        if used < (STOP_AT if self._page else START_AT):
            self._page, self._min_age = 0, MIN_AGE
            return _CHECK_EVERY
        if not self._page:
            self._page, self._kept, self._pause = _FIRST_PAGE, 0, 0.0
        return self._prune_page(used)

    def last_pass(self) -> None:
        """Make room before the worker stops. After `--burst`, there may be nobody else to do it."""
        deadline = monotonic() + _LAST_PASS_SECONDS
        try:
            if (used := self._store.memory_used()) < URGENT_AT:
                return
            self._page, self._kept, self._min_age = _FIRST_PAGE, 0, 0.0
            while self._page and used >= START_AT and monotonic() < deadline:
                self._prune_page(used)
                used = self._store.memory_used()
        except TarryError as error:
            log.debug("Stopping without pruning early: %s", error)

    def _prune_page(self, used: float) -> float:
        started, now = monotonic(), self._engine.core.store.now()
        rows = self._store.succeeded_jobs(self._kept, self._page)
        deleted = delete_unneeded(self._engine, [r for r in rows if r and self._is_old(r, now)])
        if deleted:
            self._warn(used)
        self._kept += len(rows) - deleted
        # At most a tenth of the time is spent on looking again at jobs that must stay.
        self._pause += 10 * (monotonic() - started) * (1 - deleted / max(len(rows), 1))
        if len(rows) == self._page:
            self._page = min(2 * self._page, _LARGEST_PAGE)
            return 0.0
        self._page = 0
        return min(max(self._pause, _CHECK_EVERY), _LONGEST_PAUSE)

    def _is_old(self, row: JobRow, now: float) -> bool:
        if row.state is not State.SUCCEEDED or row.min_format > FORMAT:
            return False
        # A job from a broker must outlast redelivery, or a second delivery would run it again.
        return now - (row.finished_at or 0) >= max(
            self._min_age, JobMetadata.load(row.metadata).min_keep
        )

    def _warn(self, used: float) -> None:
        if monotonic() - self._logged_at >= _LOG_EVERY:
            self._logged_at = monotonic()
            log.warning(
                "%s uses %.0f%% of maxmemory, so succeeded jobs and their results are being pruned "
                "early. To avoid this, raise maxmemory or lower the tasks' keep=",
                self._engine.core.store.description, 100 * used,
            )  # fmt: skip

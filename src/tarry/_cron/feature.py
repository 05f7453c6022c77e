"""The hooks that keep a schedule's history up to date with its jobs."""

from tarry._cron import records
from tarry._cron.declarations import Declarations
from tarry._cron.firing import ScheduleUpdate, fire
from tarry._cron.records import CHANNEL
from tarry._cron.scheduler import LATE_AFTER, Scheduler
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow, RecordLocked

_CATCH_UP_TIMER = "schedule"


class CronFeature(Feature):
    def __init__(self, engine: Engine, declared: Declarations) -> None:
        self._engine, self._declared = engine, declared
        self._starting: set[str] = set()  # workers that have not yet looked for due ticks
        engine.timers.handlers[_CATCH_UP_TIMER] = self._continue_catching_up

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        scheduler = Scheduler(self._engine, self._declared, worker)
        self._starting.add(worker.id)

        def step() -> float:
            pause = scheduler.step()
            self._starting.discard(worker.id)
            return pause

        return [MaintenanceTask("schedules", step, CHANNEL, scheduler.close)]

    def has_drained(self, worker: WorkerInfo) -> bool:
        return worker.id not in self._starting

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        name = job.metadata.schedule
        if name is None or (stored := records.load(tx, name)) is None:
            return
        if entry := stored.unfinished.pop(job.row.id, None):
            entry.copy_from(job)
            if stored.last_run and stored.last_run.number == entry.number:
                stored.last_run = entry
            records.update_entry(tx, name, stored, entry)
            if stored.catching_up and not stored.unfinished:
                set_timer(tx, _CATCH_UP_TIMER, name)

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        name, tick = job.metadata.schedule, job.metadata.tick
        if name and tick and (stored := records.load(tx, name)):
            update = ScheduleUpdate(self._engine, tx, name, stored)
            update.record_run(job.row.id, tick, triggered=True)

    def _continue_catching_up(self, names: list[str]) -> None:
        now = self._engine.core.store.now()
        for batch in records.batches(names):
            if locked := fire(self._engine, batch, now, now - LATE_AFTER).locked:
                raise RecordLocked(f"schedule {locked[0]!r} needs a record that is locked")

"""Where schedules take part in the life of their jobs."""

from tarry._cron import records
from tarry._cron.declarations import Declarations
from tarry._cron.firing import Firing, fire
from tarry._cron.records import CHANNEL, PREFIX, Stored
from tarry._cron.scheduler import LATE_AFTER, Scheduler
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Duty, Feature, WorkerInfo
from tarry._jobs.timers import set_timer
from tarry._stores.contract import JobRow

_NEXT_IN_TURN = "schedule"


class Ticks(Feature):
    def __init__(self, engine: Engine, declared: Declarations) -> None:
        self._engine, self._declared = engine, declared
        self._starting: set[str] = set()  # workers that have yet to look for due ticks
        engine.timers.handlers[_NEXT_IN_TURN] = self._fire_next

    def duties(self, worker: WorkerInfo) -> list[Duty]:
        scheduler = Scheduler(self._engine, self._declared, worker)
        self._starting.add(worker.id)

        def step() -> float:
            pause = scheduler.step()
            self._starting.discard(worker.id)
            return pause

        return [Duty("schedules", step, CHANNEL, scheduler.close)]

    def has_drained(self, worker: WorkerInfo) -> bool:
        return worker.id not in self._starting

    def ended(self, change: Change, job: Entry) -> None:
        name = job.notes.schedule
        if name is None or (stored := change.load(PREFIX + name, Stored)) is None:
            return
        if line := stored.unfinished.pop(job.row.id, None):
            line.follow(job)
            if stored.last_run and stored.last_run.number == line.number:
                stored.last_run = line
            records.rewrite(change, name, stored, line)
            if stored.behind and not stored.unfinished:
                set_timer(change, _NEXT_IN_TURN, name)

    def replayed(self, change: Change, job: Entry, was: JobRow) -> None:
        name, tick = job.notes.schedule, job.notes.tick
        if name and tick and (stored := change.load(PREFIX + name, Stored)):
            Firing(self._engine, change, name, stored).track(job.row.id, tick, triggered=True)

    def _fire_next(self, names: list[str]) -> None:
        now = self._engine.core.store.now()
        for batch in records.batches(names):
            fire(self._engine, batch, now, now - LATE_AFTER)

"""`app.schedules`: looking at schedules and changing them, for all replicas at once."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, Unpack

import msgspec

from tarry._core import checks
from tarry._core.paging import records as scan
from tarry._cron import records
from tarry._cron.declarations import Declaration, Declarations, ScheduleOptions, Target
from tarry._cron.firing import Firing, last_runs, read
from tarry._cron.records import CALLS, CHANGES, CHANNEL, HISTORY, PREFIX, Line, Stored
from tarry._cron.status import UNSTORED, ScheduleStatus, Tick, refresh, status_of, tick_of
from tarry._errors import InvalidArgument, InvalidState, ScheduleNotFound, TooLarge
from tarry._jobs.change import Change
from tarry._jobs.engine import Engine
from tarry._jobs.job import Job

T = TypeVar("T")

log = logging.getLogger("tarry")


class Schedules:
    def __init__(self, engine: Engine, declared: Declarations) -> None:
        self._engine, self._core, self._declared = engine, engine.core, declared

    def all(self) -> list[ScheduleStatus]:
        """Every schedule in the store or in this app's code, by name."""
        return self._statuses(*self._stored())

    async def aall(self) -> list[ScheduleStatus]:
        return await self._core.offload(self.all)

    def get(self, name: str) -> ScheduleStatus:
        """Raises `ScheduleNotFound`, as all methods do that take the name of one."""
        return self._statuses({name: self._read(name)}, self._core.store.now())[0]

    async def aget(self, name: str) -> ScheduleStatus:
        return await self._core.offload(self.get, name)

    def history(self, name: str, limit: int = HISTORY) -> list[Tick]:
        """What became of its latest ticks, newest first."""
        self._read(name)
        store = self._core.store
        found = store.scan(records.history_prefix(name), HISTORY)
        lines = [msgspec.json.decode(record.value, type=Line) for record in found]
        lines.sort(key=lambda line: -line.number)
        del lines[checks.whole(limit, "limit", 1) :]
        refresh(store, lines)
        return list(map(tick_of, lines))

    async def ahistory(self, name: str, limit: int = HISTORY) -> list[Tick]:
        return await self._core.offload(self.history, name, limit)

    def add(self, name: str, call: Target, **options: Unpack[ScheduleOptions]) -> ScheduleStatus:
        """Store a schedule until it is removed. Adding a name again changes that schedule."""
        new = Declaration(self._engine, name, call, options)

        def decide(change: Change) -> tuple[Stored, float]:
            self._refuse_if_declared(new.name, change.load(PREFIX + new.name, Stored), "replaced")
            return new.put(change, None), change.now

        stored, now = self._change(new.name, decide)
        status = self._statuses({new.name: stored}, now)[0]
        for warning in status.warnings:
            log.warning("Schedule %s (%s): %s", name, status.cron, warning)
        return status

    async def aadd(
        self, name: str, call: Target, **options: Unpack[ScheduleOptions]
    ) -> ScheduleStatus:
        return await self._core.offload(self.add, name, call, **options)

    def remove(self, name: str) -> None:
        """Delete a schedule and its history. The jobs that it has made go on."""

        def decide(change: Change) -> None:
            stored = self._load(change, name)
            self._refuse_if_declared(name, stored, "removed")
            records.erase(change, name, stored)

        self._change(name, decide)

    async def aremove(self, name: str) -> None:
        await self._core.offload(self.remove, name)

    def pause(self, name: str) -> None:
        """Fire no tick until `resume`, whatever is restarted or deployed."""

        def decide(change: Change) -> None:
            stored = self._load(change, name)
            stored.paused = stored.paused or change.now
            change.store(PREFIX + name, stored)

        self._change(name, decide)

    async def apause(self, name: str) -> None:
        await self._core.offload(self.pause, name)

    def resume(self, name: str) -> None:
        """Go on from the next tick. Those that fell in the pause are not caught up."""

        def decide(change: Change) -> None:
            stored = self._load(change, name)
            if stored.paused is not None:
                firing = Firing(self._engine, change, name, stored)
                stored.paused, stored.behind = None, False
                if stored.due <= change.now:
                    last = stored.latest_due(change.now)
                    firing.pass_over(stored.tick, last, "paused", "the schedule was paused")

        self._change(name, decide)

    async def aresume(self, name: str) -> None:
        await self._core.offload(self.resume, name)

    def trigger(self, name: str) -> Job[Any]:
        """Run it now, even if paused. Raises `InvalidState` if that would be a refused overlap."""
        jobs, lost = last_runs(self._core.store, [self._read(name)])

        def decide(change: Change) -> Job[Any]:
            return Firing(self._engine, change, name, self._load(change, name), lost).trigger()

        job = self._engine.change(decide, jobs, [PREFIX + name, CALLS + name], skip_locked=True)
        if self._engine.inline:
            self._engine.inline()
        return job

    async def atrigger(self, name: str) -> Job[Any]:
        return await self._core.offload(self.trigger, name)

    def _start(self) -> None:
        """Store the schedules in this app's code that no worker has, so that their time runs."""
        if names := list(self._declared.by_name):
            keys = [CHANGES, *(PREFIX + name for name in names)]
            self._engine.change(lambda change: [self._load(change, n) for n in names], records=keys)

    def _stored(self) -> tuple[dict[str, Stored], float]:
        store = self._core.store
        found = {r.key.removeprefix(PREFIX): records.decode(r.value) for r in scan(store, PREFIX)}
        now = store.now()
        for name in self._declared.by_name.keys() - found.keys():
            found[name] = self._declared.by_name[name].apply(None, UNSTORED, now)
        return found, now

    def _statuses(self, found: dict[str, Stored], now: float) -> list[ScheduleStatus]:
        refresh(self._core.store, (s.last_run for s in found.values() if s.last_run))
        return [status_of(name, found[name], now) for name in sorted(found)]

    def _read(self, name: str) -> Stored:
        store = self._core.store
        stored = read(store, [_checked(name)]).get(name)
        return stored or self._declaration(name).apply(None, UNSTORED, store.now())

    def _load(self, change: Change, name: str) -> Stored:
        if stored := change.load(PREFIX + name, Stored):
            return stored
        records.announce(change, [name])
        return self._declaration(name).put(change, self._declared.release)

    def _declaration(self, name: str) -> Declaration:
        if name not in self._declared.by_name:
            raise _not_found(name)
        return self._declared.by_name[name]

    def _change(self, name: str, decide: Callable[[Change], T]) -> T:
        def announced(change: Change) -> T:
            records.announce(change, [name])
            return decide(change)

        result = self._engine.change(announced, records=[CHANGES, PREFIX + _checked(name)])
        self._core.store.publish(CHANNEL)
        return result

    def _refuse_if_declared(self, name: str, stored: Stored | None, verb: str) -> None:
        elsewhere = stored and stored.release is not None and stored.undeclared is None
        if elsewhere or name in self._declared.by_name:
            raise InvalidState(
                f"schedule {name!r} is declared in code, so it can't be {verb} at run time. "
                "Pause it, or change the code"
            )


def _not_found(name: object) -> ScheduleNotFound:
    return ScheduleNotFound(f"no schedule is named {str(name)[:255]!r}")


def _checked(name: str) -> str:
    """Names arrive from URLs and terminals, so whatever cannot be one is simply not found."""
    try:
        return checks.name(name, "name")
    except (InvalidArgument, TooLarge):
        raise _not_found(name) from None

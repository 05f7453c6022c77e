"""`app.schedules`: reading schedules, and changing them for all workers at once."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar, Unpack

import msgspec

from tarry._core import checks
from tarry._cron import records, renames
from tarry._cron.declarations import Declarations, ScheduleDeclaration, ScheduleOptions, Target
from tarry._cron.firing import ScheduleUpdate, unfinished_runs
from tarry._cron.records import (
    CALLS,
    CHANGES,
    CHANNEL,
    HISTORY,
    PREFIX,
    HistoryEntry,
    StoredSchedule,
)
from tarry._cron.status import NOT_STORED, ScheduleStatus, Tick, refresh, status_of, tick_of
from tarry._errors import InvalidArgument, InvalidState, ScheduleNotFound, TooLarge
from tarry._jobs.api.job import Job
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import RecordLocked

T = TypeVar("T")

log = logging.getLogger("tarry")


class Schedules:
    """The schedules of an app, at `app.schedules`. A change reaches every worker within a second.

    Example:
        app.schedules.add("report/north", report.prepare("north"), cron="0 6 * * MON-FRI")
        app.schedules.pause("report/north")
    """

    def __init__(self, engine: Engine, declared: Declarations) -> None:
        self._engine, self._core, self._declared = engine, engine.core, declared

    def all(self) -> list[ScheduleStatus]:
        """Return every schedule that is in the store or in this app's code, sorted by name."""
        return self._statuses(*self._read_all())

    async def aall(self) -> list[ScheduleStatus]:
        """The async form of `all`."""
        return await self._core.offload(self.all)

    def get(self, name: str) -> ScheduleStatus:
        """Return the status of one schedule, with its next run and its last run.

        Raises:
            ScheduleNotFound: No schedule has this name.
        """
        stored = self._read(name, self._stored_name(name))
        return self._statuses({name: stored}, self._core.store.now())[0]

    async def aget(self, name: str) -> ScheduleStatus:
        """The async form of `get`."""
        return await self._core.offload(self.get, name)

    def history(self, name: str, limit: int = HISTORY) -> list[Tick]:
        """Return what happened to a schedule's latest ticks, newest first.

        Args:
            name: The schedule's name.
            limit: The most entries to return. The store keeps the last 200.

        Raises:
            ScheduleNotFound: No schedule has this name.
        """
        store, stored_name = self._core.store, self._stored_name(name)
        self._read(name, stored_name)
        found = store.scan(records.history_prefix(stored_name), HISTORY)
        entries = [msgspec.json.decode(record.value, type=HistoryEntry) for record in found]
        entries.sort(key=lambda entry: -entry.number)
        del entries[checks.whole(limit, "limit", 1) :]
        refresh(store, entries)
        return list(map(tick_of, entries))

    async def ahistory(self, name: str, limit: int = HISTORY) -> list[Tick]:
        """The async form of `history`."""
        return await self._core.offload(self.history, name, limit)

    def add(self, name: str, call: Target, **options: Unpack[ScheduleOptions]) -> ScheduleStatus:
        """Store a schedule, and return its status. It fires until it is removed.

        Adding the same name again changes that schedule, and keeps its pause and history.

        Args:
            name: The schedule's name.
            call: A call from `task.prepare(...)`, or a task that needs no arguments.
            **options: `cron` or `every`, and the other `ScheduleOptions`.

        Raises:
            InvalidArgument: An option is wrong, or the call cannot be repeated.
            InvalidCron: The expression or its time zone is not valid.
            InvalidState: A schedule of this name is declared in code.
        """
        new = ScheduleDeclaration(self._engine, name, call, options)

        def decide(tx: JobTransaction, stored_name: str) -> tuple[StoredSchedule, float]:
            self._refuse_if_declared(name, records.load(tx, stored_name), "replaced")
            if stored_name != name:
                records.announce(tx, [name])
            return new.put(tx, name, None), tx.now

        stored, now = self._update(name, decide)
        status = self._statuses({name: stored}, now)[0]
        for warning in status.warnings:
            log.warning("Schedule %s (%s): %s", name, status.cron, warning)
        return status

    async def aadd(
        self, name: str, call: Target, **options: Unpack[ScheduleOptions]
    ) -> ScheduleStatus:
        """The async form of `add`."""
        return await self._core.offload(self.add, name, call, **options)

    def remove(self, name: str) -> None:
        """Delete a schedule and its history. The jobs that it has made still run.

        Raises:
            ScheduleNotFound: No schedule has this name.
            InvalidState: The schedule is declared in code.
        """

        def decide(tx: JobTransaction, stored_name: str) -> None:
            stored = self._load(tx, name, stored_name)
            self._refuse_if_declared(name, stored, "removed")
            records.delete(tx, stored_name, stored)

        self._update(name, decide)

    async def aremove(self, name: str) -> None:
        """The async form of `remove`."""
        await self._core.offload(self.remove, name)

    def pause(self, name: str) -> None:
        """Stop a schedule from firing until `resume`. Restarts and deploys keep the pause.

        Ticks that are overdue at this moment are recorded as missed, and raise an alert.

        Raises:
            ScheduleNotFound: No schedule has this name.
        """

        def decide(tx: JobTransaction, stored_name: str) -> None:
            stored = self._load(tx, name, stored_name)
            stored.paused_at = stored.paused_at or tx.now
            ScheduleUpdate(self._engine, tx, stored_name, stored).miss_ticks_before_pause()

        self._update(name, decide)

    async def apause(self, name: str) -> None:
        """The async form of `pause`."""
        await self._core.offload(self.pause, name)

    def resume(self, name: str) -> None:
        """Let a paused schedule fire again, from its next tick. Ticks in the pause do not run.

        Raises:
            ScheduleNotFound: No schedule has this name.
        """

        def decide(tx: JobTransaction, stored_name: str) -> None:
            stored = self._load(tx, name, stored_name)
            if stored.paused_at is not None:
                update = ScheduleUpdate(self._engine, tx, stored_name, stored)
                update.miss_ticks_before_pause()  # if the first release has paused it
                stored.paused_at, stored.catching_up = None, False
                if stored.due <= tx.now:
                    last = stored.latest_due(tx.now)
                    update.record_gap(stored.next_tick, last, "paused", "the schedule was paused")

        self._update(name, decide)

    async def aresume(self, name: str) -> None:
        """The async form of `resume`."""
        await self._core.offload(self.resume, name)

    def trigger(self, name: str) -> Job[Any]:
        """Enqueue a run of the schedule now, even if it is paused, and return the job.

        If a tick is overdue, this run is that tick's run.

        Raises:
            ScheduleNotFound: No schedule has this name.
            InvalidState: The last run has not ended and `overlap` is False, or the task is
                unique and has an unfinished job.
        """
        store, stored_name = self._core.store, self._stored_name(name)
        jobs, lost = unfinished_runs(store, [self._read(name, stored_name)])
        keys = [PREFIX + stored_name, CALLS + stored_name]

        def decide(tx: JobTransaction) -> Job[Any]:
            stored = self._load(tx, name, stored_name)
            return ScheduleUpdate(self._engine, tx, stored_name, stored, lost).trigger()

        deadline = monotonic() + store.timeout
        while True:
            try:
                job = self._engine.transact(decide, jobs, keys, skip_locked=True)
                break
            except RecordLocked:  # usually a worker is firing the schedule at this moment
                if monotonic() > deadline:
                    raise
        if self._engine.inline:
            self._engine.inline()
        return job

    async def atrigger(self, name: str) -> Job[Any]:
        """The async form of `trigger`."""
        return await self._core.offload(self.trigger, name)

    def _start(self) -> None:
        """Store the declared schedules that no worker has stored yet, so that they can be due."""
        if declared := self._declared.by_name:
            names = renames.stored_names(self._core.store, declared, declared)
            self._engine.transact(
                lambda tx: [self._load(tx, *pair) for pair in names.items()],
                records=[CHANGES, *(PREFIX + name for name in names.values())],
            )

    def _read_all(self) -> tuple[dict[str, StoredSchedule], float]:
        """Return every schedule by its public name, and the store's time."""
        store, declared = self._core.store, self._declared.by_name
        found, now = renames.read_all(store, declared), store.now()
        for name in declared.keys() - found.keys():
            found[name] = declared[name].apply(None, NOT_STORED, now)
        return found, now

    def _statuses(self, found: dict[str, StoredSchedule], now: float) -> list[ScheduleStatus]:
        refresh(self._core.store, (s.last_run for s in found.values() if s.last_run))
        return [
            status_of(name, renames.current_task_name(self._engine, stored.rule.task), stored, now)
            for name, stored in sorted(found.items())
        ]

    def _stored_name(self, name: str) -> str:
        return renames.stored_names(self._core.store, [_checked(name)], self._declared.by_name)[
            name
        ]

    def _read(self, name: str, stored_name: str) -> StoredSchedule:
        store = self._core.store
        stored = records.read(store, [stored_name]).get(stored_name)
        return stored or self._declaration(name).apply(None, NOT_STORED, store.now())

    def _load(self, tx: JobTransaction, name: str, stored_name: str) -> StoredSchedule:
        if stored := records.load(tx, stored_name):
            return stored
        records.announce(tx, [stored_name])
        return self._declaration(name).put(tx, stored_name, self._declared.version)

    def _declaration(self, name: str) -> ScheduleDeclaration:
        if name not in self._declared.by_name:
            raise _not_found(name)
        return self._declared.by_name[name]

    def _update(self, name: str, decide: Callable[[JobTransaction, str], T]) -> T:
        stored_name = self._stored_name(name)

        def announced(tx: JobTransaction) -> T:
            records.announce(tx, [stored_name])
            return decide(tx, stored_name)

        result = self._engine.transact(announced, records=[CHANGES, PREFIX + stored_name])
        self._core.store.publish(CHANNEL)
        return result

    def _refuse_if_declared(self, name: str, stored: StoredSchedule | None, verb: str) -> None:
        elsewhere = stored and stored.code_version is not None and stored.undeclared_at is None
        if elsewhere or name in self._declared.by_name:
            raise InvalidState(
                f"schedule {name!r} is declared in code, so it can't be {verb} at run time. "
                "Pause it, or change the code"
            )


def _not_found(name: object) -> ScheduleNotFound:
    return ScheduleNotFound(f"no schedule is named {str(name)[:255]!r}")


def _checked(name: str) -> str:
    """Names come from URLs and terminals, so an invalid name is reported as not found."""
    try:
        return checks.name(name, "name")
    except (InvalidArgument, TooLarge):
        raise _not_found(name) from None

"""A schedule and its history as users see them at one moment."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from tarry._core.checks import moment
from tarry._cron import records
from tarry._cron.expression import NEVER, InvalidCron
from tarry._cron.records import HistoryEntry, StoredSchedule
from tarry._cron.scheduler import OVERDUE_AFTER
from tarry._jobs.state.transaction import LoadedJob
from tarry._stores.contract import FINAL, Store

NOT_STORED = ""  # the code version of a schedule that is only in this process's code


@dataclass(frozen=True, slots=True, kw_only=True)
class Tick:
    """An entry in a schedule's history: one job, or a series of ticks that got no job.

    Attributes:
        at: The time of the tick, or of the first tick in the series.
        outcome: The job's state, or "missed", "skipped" or "paused".
        reason: Why the tick got no job, or the job's last error.
        count: The number of ticks in the series.
        until: The time of the last tick, if there are several.
        triggered: Whether `trigger` or a replay started the run.
        job_id: The job's id. The entry keeps it after the job is pruned.
        attempt: The number of the job's latest attempt.
        worker: The id of the worker that ran that attempt.
        enqueued_at: When the job was stored.
        started_at: When its latest attempt started.
        finished_at: When the job ended.
        duration: The seconds that its last attempt took.
        late: The seconds by which the job was enqueued late, or None if it was on time.
    """

    at: datetime
    outcome: str
    reason: str | None
    count: int
    until: datetime | None
    triggered: bool
    job_id: str | None
    attempt: int
    worker: str | None
    enqueued_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    duration: float | None
    late: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleStatus:
    """A schedule at the moment when it was read. `app.schedules` returns these.

    Attributes:
        name: The schedule's name.
        task: The name of the task that it runs.
        queue: The queue of its jobs.
        cron: Its cron expression, or None for an interval.
        every: Its interval in seconds, or None for a cron expression.
        tz: The time zone of `cron`.
        sentence: The timing in words, such as "Every 5 minutes".
        warnings: Common mistakes that the expression may have.
        spread: The longest delay after a tick, in seconds.
        catch_up: Which missed ticks run: "latest", "all" or "none".
        overlap: Whether a run may start before the last one has ended.
        in_code: False if the schedule was added with `app.schedules.add`.
        state: "active", "overdue", "catching up", "paused", "new", "undeclared", or "ended"
            once its year field allows no more runs.
        paused: Whether it is paused.
        next_run: When it fires next, with its spread. None if it is paused, undeclared or ended.
        last_run: The latest tick that got a job.
        last_missed: The ticks since `last_run` that got no job.
    """

    name: str
    task: str
    queue: str
    cron: str | None
    every: float | None
    tz: str
    sentence: str
    warnings: list[str]
    spread: float
    catch_up: str
    overlap: bool
    in_code: bool
    state: str
    paused: bool
    next_run: datetime | None
    last_run: Tick | None
    last_missed: Tick | None


def refresh(store: Store, entries: Iterable[HistoryEntry]) -> None:
    """Update entries from their jobs. An entry is stored only when its job is made and ends."""
    unfinished: dict[str, list[HistoryEntry]] = {}
    for entry in entries:
        if entry.job and entry.outcome not in FINAL:
            unfinished.setdefault(entry.job, []).append(entry)
    for ids in records.batches(unfinished):
        for job_id, row in store.get(ids).items():
            for entry in unfinished[job_id]:
                entry.copy_from(LoadedJob(row))


def _moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else moment(timestamp)


def tick_of(entry: HistoryEntry) -> Tick:
    return Tick(
        at=moment(entry.tick),
        outcome=entry.outcome,
        reason=entry.reason,
        count=entry.count,
        until=_moment(entry.until),
        triggered=entry.triggered,
        job_id=entry.job,
        attempt=entry.attempt,
        worker=entry.worker,
        enqueued_at=_moment(entry.enqueued),
        started_at=_moment(entry.started),
        finished_at=_moment(entry.finished),
        duration=entry.finished - entry.started if entry.finished and entry.started else None,
        late=entry.late,
    )


def _state(stored: StoredSchedule, now: float) -> str:
    if stored.paused_at is not None:
        return "paused"
    if stored.undeclared_at is not None:
        return "undeclared"
    if stored.code_version == NOT_STORED:
        return "new"
    if stored.next_tick >= NEVER:
        return "ended"
    if stored.is_overdue(now, OVERDUE_AFTER):
        return "overdue"
    return "catching up" if stored.catching_up else "active"


def status_of(name: str, task: str, stored: StoredSchedule, now: float) -> ScheduleStatus:
    rule, run, gap = stored.rule, stored.last_run, stored.last_gap
    timing = rule.timing
    try:
        sentence, warnings = timing.explain(), timing.warnings()
    except InvalidCron as error:  # this host lacks the time zone, which must not fail a listing
        sentence, warnings = f"{timing.cron} ({timing.tz})", [str(error)]
    return ScheduleStatus(
        name=name,
        task=task,
        queue=rule.queue,
        cron=timing.written or timing.cron,
        every=timing.every,
        tz=timing.tz,
        sentence=sentence,
        warnings=warnings,
        spread=rule.spread,
        catch_up=rule.catch_up,
        overlap=rule.overlap,
        in_code=stored.code_version is not None,
        state=_state(stored, now),
        paused=stored.paused_at is not None,
        next_run=moment(stored.due) if stored.active and stored.next_tick < NEVER else None,
        last_run=tick_of(run) if run else None,
        last_missed=tick_of(gap) if gap and gap.number == stored.entry_count else None,
    )

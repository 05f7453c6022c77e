"""A schedule and its history as users see them at one moment."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from tarry._core.checks import moment
from tarry._cron import records
from tarry._cron.expression import InvalidCron
from tarry._cron.records import Line, Stored
from tarry._cron.scheduler import OVERDUE_AFTER
from tarry._jobs.change import Entry
from tarry._stores.contract import FINAL, Store

UNSTORED = ""  # the release of a schedule that is only in this process's code so far


@dataclass(frozen=True, slots=True, kw_only=True)
class Tick:
    """What became of one tick, or of a stretch of ticks that got no job."""

    at: datetime
    outcome: str  # its job's state, or "missed", "skipped" or "paused"
    reason: str | None  # why it got no job, or its job's last error
    count: int  # of the ticks in the stretch
    until: datetime | None  # the last of them, if there are several
    triggered: bool  # by hand, or by a replay
    job_id: str | None
    attempt: int
    worker: str | None
    enqueued_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    duration: float | None  # seconds, of the last attempt


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleStatus:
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
    state: str  # "active", "overdue", "catching up", "paused", "new" or "undeclared"
    paused: bool
    next_run: datetime | None  # with its spread; in the past while overdue
    last_run: Tick | None  # the latest that got a job
    last_missed: Tick | None  # the ticks since then that got none


def refresh(store: Store, lines: Iterable[Line]) -> None:
    """Lines are written when a job is made and when it ends. In between, ask the job."""
    unfinished: dict[str, list[Line]] = {}
    for line in lines:
        if line.job and line.outcome not in FINAL:
            unfinished.setdefault(line.job, []).append(line)
    for ids in records.batches(unfinished):
        for job_id, row in store.get(ids).items():
            for line in unfinished[job_id]:
                line.follow(Entry(row))


def _moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else moment(timestamp)


def tick_of(line: Line) -> Tick:
    return Tick(
        at=moment(line.tick),
        outcome=line.outcome,
        reason=line.reason,
        count=line.count,
        until=_moment(line.until),
        triggered=line.triggered,
        job_id=line.job,
        attempt=line.attempt,
        worker=line.worker,
        enqueued_at=_moment(line.enqueued),
        started_at=_moment(line.started),
        finished_at=_moment(line.finished),
        duration=line.finished - line.started if line.finished and line.started else None,
    )


def _state(stored: Stored, now: float) -> str:
    if stored.paused is not None:
        return "paused"
    if stored.undeclared is not None:
        return "undeclared"
    if stored.release == UNSTORED:
        return "new"
    if stored.is_overdue(now, OVERDUE_AFTER):
        return "overdue"
    return "catching up" if stored.behind else "active"


def status_of(name: str, stored: Stored, now: float) -> ScheduleStatus:
    rule, run, gap = stored.rule, stored.last_run, stored.last_gap
    timing = rule.timing
    try:
        sentence, warnings = timing.explain(), timing.warnings()
    except InvalidCron as error:  # this host may lack the zone, and a listing must not fail
        sentence, warnings = f"{timing.cron} ({timing.tz})", [str(error)]
    return ScheduleStatus(
        name=name,
        task=rule.task,
        queue=rule.queue,
        cron=timing.cron,
        every=timing.every,
        tz=timing.tz,
        sentence=sentence,
        warnings=warnings,
        spread=rule.spread,
        catch_up=rule.catch_up,
        overlap=rule.overlap,
        in_code=stored.release is not None,
        state=_state(stored, now),
        paused=stored.paused is not None,
        next_run=moment(stored.due) if stored.active else None,
        last_run=tick_of(run) if run else None,
        last_missed=tick_of(gap) if gap and gap.number == stored.lines else None,
    )

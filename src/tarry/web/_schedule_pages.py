"""The pages of schedules, with their timelines."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from tarry._app import App
from tarry._core.checks import moment
from tarry._cron import timeline
from tarry._cron.status import ScheduleStatus
from tarry.web._rendering import Page
from tarry.web._routes import Routes

ROUTES = Routes()

PAGE_SIZE = 50
_DAY = 86400
_SLOT = 900


class ScheduleQuery(msgspec.Struct):
    q: str = ""
    page: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 1


def needs_attention(schedule: ScheduleStatus) -> bool:
    if schedule.state in ("paused", "undeclared"):
        return False
    failed = schedule.last_run and schedule.last_run.outcome == "failed"
    missed = schedule.last_missed and schedule.last_missed.outcome != "paused"
    return bool(failed or missed or schedule.state == "overdue")


def _searched_text(app: App, schedule: ScheduleStatus) -> str:
    task = app._engine.tasks.get(schedule.task)
    return "\n".join([schedule.name, *(task.names if task else [schedule.task])]).casefold()


def _timeline_marks(schedule: ScheduleStatus, now: float) -> Iterator[float]:
    """Yield the hours from now to each run. Only the first run in each 15 minutes counts."""
    after, end = now, moment(now + _DAY)
    while found := timeline.runs(schedule, moment(after), end, 1):
        at = found[0].timestamp()
        yield round((at - now) / 3600, 2)
        after = ((at + 0.001) // _SLOT + 1) * _SLOT - 0.002


@ROUTES.get("/schedules")
def schedules(app: App, query: ScheduleQuery) -> Page:
    every, now, word = app.schedules.all(), app._core.store.now(), query.q.strip().casefold()
    matching = [one for one in every if word in _searched_text(app, one)]
    matching.sort(key=lambda one: not needs_attention(one))
    shown = matching[(query.page - 1) * PAGE_SIZE : query.page * PAGE_SIZE]
    return Page(
        "schedules",
        now=now,
        wanted=query,
        total=len(every),
        schedules=shown,
        more=len(matching) > query.page * PAGE_SIZE,
        marks={one.name: list(_timeline_marks(one, now)) for one in shown if one.next_run},
        same_minute_groups=timeline.same_minute_groups(every, moment(now)),
    )


@ROUTES.get("/schedules/{name:path}")
def schedule(app: App, name: str) -> Page:
    status, now = app.schedules.get(name), app._core.store.now()
    return Page(
        "schedule",
        now=now,
        schedule=status,
        history=app.schedules.history(name),
        upcoming=timeline.runs(status, moment(now), moment(now + 3660 * _DAY), 5),
    )

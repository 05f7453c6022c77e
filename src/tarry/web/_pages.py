"""The dashboard's pages. They only read; their buttons call the API."""

import re
from typing import Literal

import msgspec
from starlette.responses import RedirectResponse, Response

from tarry._alerts import history
from tarry._app import App
from tarry._guards.overview import breakers, locks
from tarry._jobs.api.overview import overview, worker_statuses
from tarry._jobs.features import unknown_tasks
from tarry._jobs.state.status import status_of
from tarry._stores.contract import State
from tarry.web import _job_page, _search
from tarry.web._charts import charts
from tarry.web._rendering import Page
from tarry.web._routes import Routes
from tarry.web._schedule_pages import needs_attention
from tarry.web._search import JobQuery

ROUTES = Routes()

PAGE_SIZE = 50
MAX_LISTED = 200
_JOB_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class ChartQuery(msgspec.Struct):
    minutes: Literal[5, 15, 60] = 15
    queue: str | None = None


@ROUTES.get("/")
def home(app: App, query: ChartQuery) -> Page:
    store, summary = app._core.store, overview(app._engine)
    return Page(
        "home",
        now=summary.now,
        summary=summary,
        window=query,
        charts=charts(store, summary, query.minutes, query.queue),
        workers=worker_statuses(store, summary.now),
        unknown=unknown_tasks.waiting(store),
        problem_schedules=list(filter(needs_attention, app.schedules.all())),
        breakers=[breaker for breaker in breakers(app._core) if breaker.state != "closed"],
    )


@ROUTES.get("/queues")
def queues(app: App) -> Page:
    summary = overview(app._engine)
    workers = worker_statuses(app._core.store, summary.now)
    return Page("queues", now=summary.now, summary=summary, workers=workers)


def _trimmed(query: JobQuery) -> JobQuery:
    """Remove the spaces around each field. Pasted text often has some."""
    fields = msgspec.structs.asdict(query).items()
    return JobQuery(**{name: value and value.strip() for name, value in fields})


@ROUTES.get("/jobs")
def jobs(app: App, query: JobQuery) -> Page | Response:
    store, query = app._core.store, _trimmed(query)
    query.state = query.where().state
    if query.q and _JOB_ID.fullmatch(query.q) and store.get([query.q.lower()]):
        return RedirectResponse(f"/jobs/{query.q.lower()}", 303)
    found, counts = _search.find(app._engine, query, PAGE_SIZE), store.count()
    counted = [by_state for name, by_state in counts.items() if query.queue in (None, name)]
    rows = (msgspec.structs.replace(row, result=None) for row in found.rows)
    return Page(
        "jobs",
        now=store.now(),
        wanted=msgspec.structs.asdict(query),
        found=found,
        jobs=[status_of(app._engine, row) for row in rows],
        totals={state: sum(one.get(state, 0) for one in counted) for state in State},
        queues=sorted({*counts, *filter(None, [query.queue])}),
        tasks=sorted({task.name for task in app._engine.tasks.values()}),
    )


@ROUTES.get("/jobs/{id}")
def job(app: App, id: str) -> Page:
    return Page("job", now=app._core.store.now(), **_job_page.describe(app, app.job(id)._row()))


@ROUTES.get("/failures")
def failures(app: App, query: JobQuery) -> Page:
    store = app._core.store
    query = _trimmed(JobQuery(state="failed", queue=query.queue, before=query.before))
    causes, scan = _search.causes(app._engine, query)
    counts = store.count().items()
    total = sum(one.get(State.FAILED, 0) for name, one in counts if query.queue in (None, name))
    return Page("failures", now=store.now(), wanted=query, causes=causes, scan=scan, total=total)


@ROUTES.get("/workers")
def workers(app: App) -> Page:
    store = app._core.store
    now = store.now()
    return Page("workers", now=now, workers=worker_statuses(store, now))


@ROUTES.get("/guards")
def guards(app: App) -> Page:
    known = sorted(breakers(app._core), key=lambda breaker: breaker.state == "closed")
    held = sorted(locks(app._core), key=lambda lock: lock.acquired_at)
    return Page("guards", now=app._core.store.now(), breakers=known, locks=held, most=MAX_LISTED)


@ROUTES.get("/cache")
def cache(app: App) -> Page:
    return Page("cache", now=app._core.store.now(), report=app.cache.report(), most=MAX_LISTED)


@ROUTES.get("/alerts")
def alerts(app: App) -> Page:
    recent = history.recent(app._core, MAX_LISTED + 1)
    return Page("alerts", now=app._core.store.now(), alerts=recent, most=MAX_LISTED)

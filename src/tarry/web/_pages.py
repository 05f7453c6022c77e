"""The dashboard's pages. They only read; their buttons call the API."""

import msgspec

from tarry._alerts import history
from tarry._app import App
from tarry._guards.overview import breakers
from tarry._jobs.api.overview import overview, worker_statuses
from tarry._jobs.features import unknown_tasks
from tarry.web import _failing
from tarry.web._charts import WINDOWS, Minutes, charts
from tarry.web._rendering import Page
from tarry.web._routes import Routes
from tarry.web._schedule_pages import needs_attention

ROUTES = Routes()

MAX_LISTED = 200


class ChartQuery(msgspec.Struct):
    minutes: Minutes = 15
    queue: str | None = None


@ROUTES.get("/")
def home(app: App, query: ChartQuery) -> Page:
    store, summary, schedules = app._core.store, overview(app._engine), app.schedules.all()
    waits = [queue.wait or 0 for queue in summary.queues if query.queue in (None, queue.name)]
    return Page(
        "home",
        now=summary.now,
        summary=summary,
        window=query,
        windows=WINDOWS,
        charts=charts(app.history(60 * query.minutes, queue=query.queue), max(waits, default=0)),
        workers=worker_statuses(store, summary.now),
        unknown=unknown_tasks.waiting(store),
        retries=_failing.retrying(app._engine, summary),
        failing_often=_failing.failing_often(app._engine, summary.now),
        problem_schedules=list(filter(needs_attention, schedules)),
        paused_schedules=[schedule for schedule in schedules if schedule.paused],
        breakers=[breaker for breaker in breakers(app._core) if breaker.state != "closed"],
    )


@ROUTES.get("/queues")
def queues(app: App) -> Page:
    summary = overview(app._engine)
    workers = worker_statuses(app._core.store, summary.now)
    return Page("queues", now=summary.now, summary=summary, workers=workers)


@ROUTES.get("/workers")
def workers(app: App) -> Page:
    store = app._core.store
    now = store.now()
    return Page("workers", now=now, workers=worker_statuses(store, now))


@ROUTES.get("/guards")
def guards(app: App) -> Page:
    known = sorted(app.breakers(), key=lambda breaker: breaker.state == "closed")
    held = sorted(app.locks(), key=lambda lock: (not lock.waiting, lock.acquired_at))
    now = app._core.store.now()
    return Page("guards", now=now, breakers=known, locks=held, most=MAX_LISTED)


@ROUTES.get("/cache")
def cache(app: App) -> Page:
    return Page("cache", now=app._core.store.now(), report=app.cache.report(), most=MAX_LISTED)


@ROUTES.get("/alerts")
def alerts(app: App) -> Page:
    recent = history.recent(app._core, MAX_LISTED + 1)
    return Page("alerts", now=app._core.store.now(), alerts=recent, most=MAX_LISTED)

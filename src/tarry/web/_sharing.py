"""The routes and the page for limits, fair keys and ordered keys."""

from typing import Annotated

from msgspec import Meta, Struct

from tarry._app import App
from tarry._jobs.api import sharing
from tarry._jobs.api.limits import LimitStatus
from tarry._jobs.state.status import JobStatus
from tarry.web import _api, _pages
from tarry.web._api import LimitQuery
from tarry.web._rendering import Page

_LISTED = 25


class LimitList(Struct):
    limits: list[LimitStatus]


class CountQuery(Struct):
    count: Annotated[int, Meta(ge=1)]


class Backlogs(Struct):
    backlogs: list[sharing.Backlog]


class BlockedKeys(Struct):
    blocked: list[sharing.BlockedKey]


@_api.ROUTES.get("/api/limits")
def list_limits(app: App) -> LimitList:
    """List concurrency and rate limits, with their use and their waiting jobs."""
    return LimitList(app.limits.all())


@_api.ROUTES.post("/api/limits/{name:path}/set")
def set_limit(app: App, name: str, query: CountQuery) -> LimitList:
    """Change a limit's count until it is reset, and list the limits."""
    app.limits.set(name, query.count)
    return list_limits(app)


@_api.ROUTES.post("/api/limits/{name:path}/reset")
def reset_limit(app: App, name: str) -> LimitList:
    """Give a limit the count from the code again, and list the limits."""
    app.limits.reset(name)
    return list_limits(app)


@_api.ROUTES.get("/api/backlogs")
def list_backlogs(app: App, query: LimitQuery) -> Backlogs:
    """List the fair keys that have the most jobs waiting."""
    return Backlogs(sharing.backlogs(app._engine, query.limit))


@_api.ROUTES.get("/api/blocked")
def list_blocked(app: App, query: LimitQuery) -> BlockedKeys:
    """List the ordered keys that are blocked, each with the job that blocks it."""
    return BlockedKeys(sharing.blocked_keys(app._engine, query.limit))


@_api.ROUTES.post("/api/jobs/{id}/skip")
def skip_job(app: App, id: str) -> JobStatus:
    """Let the ordered jobs go on that this failed job holds."""
    app.job(id).skip()
    return _api.get_job(app, id)


@_pages.ROUTES.get("/limits")
def limits(app: App) -> Page:
    engine = app._engine
    return Page(
        "limits",
        limits=app.limits.all(),
        backlogs=sharing.backlogs(engine, _LISTED),
        blocked=sharing.blocked_keys(engine, _LISTED),
        most=_pages.MAX_LISTED,
    )

"""The routes and the page for limits, fair keys and ordered keys."""

from typing import Annotated

from msgspec import Meta, Struct

from tarry._app import App
from tarry._jobs.api import holders, sharing
from tarry._jobs.api.limits import LimitStatus
from tarry._jobs.features import catalog
from tarry._jobs.state.status import JobStatus
from tarry.web import _api, _pages
from tarry.web._api import LimitQuery
from tarry.web._http import HttpError
from tarry.web._rendering import Page

_LISTED = 25


class LimitList(Struct):
    limits: list[LimitStatus]


class LimitKeys(Struct):
    keys: list[holders.LimitKeyStatus]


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


@_api.ROUTES.get("/api/limits/{name:path}/keys")
def list_limit_keys(app: App, name: str, query: LimitQuery) -> LimitKeys:
    """List the busiest keys of a limit, with the jobs that hold each and the next that waits."""
    if all(limit.name != name for limit in app.limits.all()):
        raise _no_limit(name)
    return LimitKeys(holders.limit_keys(app._engine, name, query.limit))


def _no_limit(name: str) -> HttpError:
    return HttpError(404, f"no limit named {name!r} is declared or in use", "name")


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
        now=app._core.store.now(),
        limits=app.limits.all(),
        backlogs=sharing.backlogs(engine, _LISTED),
        blocked=sharing.blocked_keys(engine, _LISTED),
        most=_pages.MAX_LISTED,
    )


@_pages.ROUTES.get("/limits/{name:path}")
def limit(app: App, name: str) -> Page:
    engine, store = app._engine, app._core.store
    tasks = sorted({f.name for f in catalog.read_all(engine).values() if name in f.limits})
    # Without the app's code, a limit that is not in use has no status.
    status = next((limit for limit in app.limits.all() if limit.name == name), None)
    if not (status or tasks):
        raise _no_limit(name)
    keys = holders.limit_keys(engine, name, _LISTED + 1)
    ids = [i for key in keys for i in (*key.holders, key.next_job_id) if i]
    rows = store.get(ids, payloads=False) if ids else {}
    return Page(
        "limit", now=store.now(), name=name, limit=status, tasks=tasks, keys=keys, rows=rows,
        most=_LISTED,
    )  # fmt: skip

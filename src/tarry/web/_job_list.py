"""The pages that list jobs: all of them, a batch's members, and failures by their cause."""

import contextlib
from datetime import datetime
from typing import Any

import msgspec
from starlette.responses import RedirectResponse, Response

from tarry._app import App
from tarry._errors import JobNotFound
from tarry._jobs.api import holders
from tarry._jobs.features import batches, catalog, keys, tags
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.status import status_of
from tarry._stores.contract import State
from tarry.web import _causes, _search, _words
from tarry.web._query import JobQuery
from tarry.web._rendering import Page
from tarry.web._routes import Routes

ROUTES = Routes()

PAGE_SIZE = 50


def _listing(app: App, query: JobQuery) -> dict[str, Any]:
    found = _search.find(app._engine, query, PAGE_SIZE)
    rows = (msgspec.structs.replace(row, result=None) for row in found.rows)
    return {
        "now": app._core.store.now(),
        "wanted": msgspec.structs.asdict(query),
        "found": found,
        "jobs": [(status_of(app._engine, row), holders.limit_of(row)) for row in rows],
    }


def _totals(app: App, queue: str | None) -> tuple[dict[State, int], set[str]]:
    """The numbers of jobs by state, and the names of all queues."""
    counts = app._core.store.count()
    counted = [by_state for name, by_state in counts.items() if queue in (None, name)]
    return {state: sum(one.get(state, 0) for one in counted) for state in State}, set(counts)


@ROUTES.get("/jobs")
def jobs(app: App, query: JobQuery) -> Page | Response:
    store, query = app._core.store, query.from_form()
    if query.q and _words.ID.fullmatch(given := query.q.lower()):
        if store.get([given], payloads=False):
            return RedirectResponse(f"/jobs/{given}", 303)
        if batches.read(store, given):
            return RedirectResponse(f"/batches/{given}", 303)
    keyed_id = None
    with contextlib.suppress(JobNotFound):
        keyed_id = query.q and keys.job_id(store, query.q)
    (totals, queues), search = _totals(app, query.queue), query.search()
    return Page(
        "jobs",
        **_listing(app, query),
        totals=totals,
        queues=sorted({*queues, *filter(None, [query.queue])}),
        tasks=sorted({facts.name for facts in catalog.read_all(app._engine).values()}),
        times={
            name: f"{datetime.fromtimestamp(at, query.zone()):%Y-%m-%dT%H:%M}" if at else ""
            for name, at in (("since", search.since), ("until", search.until))
        },
        keyed_id=keyed_id,
        is_tag=bool(query.q and not query.tag and tags.job_ids(store, query.q, 1, None)),
    )


class MemberQuery(msgspec.Struct):
    state: str | None = None
    before: str | None = None


@ROUTES.get("/batches/{id}")
def batch(app: App, id: str, query: MemberQuery) -> Page:
    handle = app.find_batch(id)
    rows = app._core.store.get(batches.possible_callbacks(handle._record()), payloads=False)
    callbacks = [
        status_of(app._engine, msgspec.structs.replace(row, result=None))
        for _, row in sorted(rows.items())
        if JobMetadata.load(row.metadata).of(BatchMetadata).callback_of == handle.id
    ]
    wanted = JobQuery(state=query.state, before=query.before, batch=handle.id).from_form()
    return Page("batch", **_listing(app, wanted), batch=handle.status(), callbacks=callbacks)


@ROUTES.get("/failures")
def failures(app: App, query: JobQuery) -> Page:
    state = State.SCHEDULED if query.from_form().state == State.SCHEDULED else State.FAILED
    wanted = JobQuery(
        state=state, queue=query.queue, task=query.task, before=query.before
    ).from_form()
    scan = _search.JobScan(app._engine, wanted)
    return Page(
        "failures",
        now=app._core.store.now(),
        wanted=wanted,
        causes=_causes.causes(app._engine, scan),
        scan=scan,
        total=_totals(app, wanted.queue)[0][state],
    )

"""The page of one job: its status, waits, data, log, steps and related jobs."""

import contextlib
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec

from tarry._app import App
from tarry._codec import without_mark
from tarry._codec.file_ids import unescape_keys
from tarry._errors import DecryptionFailed, InvalidArgument, JobNotFound
from tarry._jobs.api import timeline
from tarry._jobs.api.blockers import blockers_of
from tarry._jobs.api.log_lines import LogLine, visible_lines
from tarry._jobs.api.privacy import Privacy, Values
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.features.callbacks import CallbackMetadata
from tarry._jobs.features.ordered import OrderMetadata
from tarry._jobs.features.upstream import REMEMBERED_DEPENDANTS, UpstreamMetadata, edges_of
from tarry._jobs.features.workflows.children import ChildMetadata
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.status import status_of
from tarry._stores.contract import JobRow
from tarry.web._rendering import Page
from tarry.web._routes import Routes

ROUTES = Routes()

MAX_RELATED = REMEMBERED_DEPENDANTS
_MAX_LINES = 300
_MAX_SHOWN = 20_000
_MAX_STEPS, _MAX_STEP_SHOWN, _MAX_CHILDREN = 200, 1000, 10


@dataclass
class DisplayedJson:
    text: str
    cut: bool


def _display(data: bytes | msgspec.Raw, most: int = _MAX_SHOWN) -> DisplayedJson:
    data = unescape_keys(bytes(data))
    if len(data) <= most:
        data = msgspec.json.format(data, indent=2 if len(data) > 60 else 0)
    return DisplayedJson(data[:most].decode(errors="ignore"), len(data) > most)


def _display_all(values: Values) -> dict[str, DisplayedJson | None]:
    return {name: None if value is None else _display(value) for name, value in values.items()}


@ROUTES.get("/jobs/{id}")
def job(app: App, id: str) -> Page:
    engine, row = app._engine, app.job(id)._row()
    metadata, privacy = JobMetadata.load(row.metadata), Privacy(engine, [row])
    arguments, carried, result, unreadable, batch = {}, {}, None, None, None
    lines, is_hidden = list[LogLine](), privacy.hides_values(row)
    try:
        arguments, carried = map(_display_all, privacy.call(row))
        result = row.result and _display(without_mark(engine.core.cipher.open(row.result)))
        lines = visible_lines(engine, row, is_hidden)
    except (DecryptionFailed, InvalidArgument, msgspec.DecodeError) as error:
        unreadable = str(error)
    of_batch = metadata.of(BatchMetadata)
    if batch_id := of_batch.member_of or of_batch.callback_of:
        with contextlib.suppress(JobNotFound):
            batch = app.find_batch(batch_id).status()
    blockers = blockers_of(engine, row)
    ids = [job_id for blocker in blockers for job_id in blocker.job_ids]
    return Page(
        "job",
        now=engine.core.store.now(),
        job=status_of(engine, msgspec.structs.replace(row, result=None)),
        metadata=metadata,
        blockers=blockers,
        blocking=engine.core.store.get(ids, payloads=False) if ids else {},
        arguments=arguments,
        carried=carried,
        result=result,
        unreadable=unreadable,
        hides_values=is_hidden,
        is_unknown=privacy.is_unknown(row),
        log=[(n, list(same)) for n, same in groupby(lines[-_MAX_LINES:], lambda it: it.attempt)],
        lines_left_out=max(len(lines) - _MAX_LINES, 0),
        batch=batch,
        is_callback=bool(of_batch.callback_of),
        holds_others=metadata.of(OrderMetadata).is_holding,
        **_related_jobs(app, row, metadata),
        **_workflow(app, row, metadata),
    )


def _workflow(app: App, row: JobRow, metadata: JobMetadata) -> dict[str, Any]:
    own, as_child = metadata.of(WorkflowMetadata), metadata.of(ChildMetadata)
    steps = timeline.visible_steps(app._engine, row)
    latest = steps[-_MAX_STEPS:]
    ids = [job_id for step in latest for job_id in step.job_ids[:_MAX_CHILDREN]]
    rows = app._core.store.get(ids, payloads=False) if ids else {}
    return {
        "steps": [
            (
                step,
                None
                if step.value is None
                else _display(msgspec.json.encode(step.value), _MAX_STEP_SHOWN),
                [rows[job_id] for job_id in step.job_ids[:_MAX_CHILDREN] if job_id in rows],
            )
            for step in latest
        ],
        "steps_left_out": len(steps) - len(latest),
        "awaited_signals": list(dict.fromkeys(name for w in own.waits for name in w.signals)),
        "kept_signals": {name: end - oldest for name, (oldest, end) in own.mailbox.items()},
        "parent_id": as_child.parent and as_child.parent[0],
        "undone_id": as_child.undoes and as_child.undoes[0],
    }


def _related_jobs(app: App, row: JobRow, metadata: JobMetadata) -> dict[str, Any]:
    related = metadata.of(UpstreamMetadata)
    store, before = app._core.store, related.ids
    after = [*filter(None, [related.first_dependant]), *related.more_dependants]
    if len(after) < min(related.dependants, MAX_RELATED):  # the first release has enqueued some
        edges = store.scan(prefix := edges_of(row.id), MAX_RELATED, values=False)
        after = list(dict.fromkeys([*after, *(edge.key.removeprefix(prefix) for edge in edges)]))
    callbacks = metadata.of(CallbackMetadata).callback_jobs
    ids = [*before[:MAX_RELATED], *after, *callbacks]
    rows = store.get(ids, payloads=False) if ids else {}
    upstream, downstream, called = (
        [rows[job_id] for job_id in some if job_id in rows] for some in (before, after, callbacks)
    )
    return {
        "upstream": upstream,
        "upstream_more": len(before) - len(upstream),
        "downstream": downstream,
        "downstream_more": max(related.dependants - len(downstream), 0),
        "callbacks": called,
    }

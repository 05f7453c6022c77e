"""The data for the page of one job: its status, arguments, result, steps and related jobs."""

import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec

from tarry._app import App
from tarry._codec import without_mark
from tarry._codec.file_ids import unescape_keys
from tarry._errors import DecryptionFailed, InvalidArgument, JobNotFound
from tarry._jobs.api import timeline
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.features.ordered import OrderMetadata
from tarry._jobs.features.upstream import UpstreamMetadata, edges_of
from tarry._jobs.features.workflows.children import ChildMetadata
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.status import status_of, visible_arguments
from tarry._stores.contract import JobRow

MAX_RELATED = 25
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


def describe(app: App, row: JobRow) -> dict[str, Any]:
    engine, metadata = app._engine, JobMetadata.load(row.metadata)
    arguments, result, unreadable, batch = {}, None, None, None
    try:
        stored = visible_arguments(engine, row).items()
        arguments = {name: None if value is None else _display(value) for name, value in stored}
        result = row.result and _display(without_mark(engine.core.cipher.open(row.result)))
    except (DecryptionFailed, InvalidArgument, msgspec.DecodeError) as error:
        unreadable = str(error)
    of_batch = metadata.of(BatchMetadata)
    if batch_id := of_batch.member_of or of_batch.callback_of:
        with contextlib.suppress(JobNotFound):
            batch = app.find_batch(batch_id).status()
    return {
        "job": status_of(engine, msgspec.structs.replace(row, result=None)),
        "metadata": metadata,
        "is_callback": bool(of_batch.callback_of),
        "arguments": arguments,
        "result": result,
        "unreadable": unreadable,
        "batch": batch,
        "holds_others": metadata.of(OrderMetadata).is_holding,
        **_related_jobs(app, row, metadata),
        **_workflow(app, row, metadata),
    }


def _workflow(app: App, row: JobRow, metadata: JobMetadata) -> dict[str, Any]:
    own, as_child = metadata.of(WorkflowMetadata), metadata.of(ChildMetadata)
    steps = timeline.visible_steps(app._engine, row)
    latest, is_hidden = steps[-_MAX_STEPS:], timeline.hides_values(app._engine, row)
    ids = [job_id for step in latest for job_id in step.job_ids[:_MAX_CHILDREN]]
    rows = app._core.store.get(ids, payloads=False) if ids else {}
    return {
        "steps": [
            (
                step,
                None
                if step.value is None or is_hidden
                else _display(msgspec.json.encode(step.value), _MAX_STEP_SHOWN),
                [rows[job_id] for job_id in step.job_ids[:_MAX_CHILDREN] if job_id in rows],
            )
            for step in latest
        ],
        "steps_left_out": len(steps) - len(latest),
        "hides_values": is_hidden,
        "awaited_signals": list(dict.fromkeys(name for w in own.waits for name in w.signals)),
        "kept_signals": {name: end - oldest for name, (oldest, end) in own.mailbox.items()},
        "parent_id": as_child.parent and as_child.parent[0],
        "undone_id": as_child.undoes and as_child.undoes[0],
    }


def _related_jobs(app: App, row: JobRow, metadata: JobMetadata) -> dict[str, Any]:
    related = metadata.of(UpstreamMetadata)
    store, before, after = app._core.store, related.ids, []
    if related.dependants:
        prefix = edges_of(row.id)
        edges = store.scan(prefix, MAX_RELATED, values=False)
        after = [edge.key.removeprefix(prefix) for edge in edges]
    rows = store.get([*before[:MAX_RELATED], *after]) if before or after else {}
    upstream = [rows[job_id] for job_id in before if job_id in rows]
    downstream = [rows[job_id] for job_id in after if job_id in rows]
    return {
        "upstream": upstream,
        "upstream_more": len(before) - len(upstream),
        "downstream": downstream,
        "downstream_more": related.dependants - len(downstream),
    }

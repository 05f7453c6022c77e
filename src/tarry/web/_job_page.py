"""The data for the page of one job: its status, arguments, result and related jobs."""

import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec

from tarry._app import App
from tarry._codec import without_mark
from tarry._codec.file_ids import unescape_keys
from tarry._errors import DecryptionFailed, InvalidArgument, JobNotFound
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.features.steps import StepMetadata
from tarry._jobs.features.upstream import UpstreamMetadata, edges_of
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.status import status_of, visible_arguments
from tarry._stores.contract import JobRow

MAX_RELATED = 25
_MAX_SHOWN = 20_000


@dataclass
class DisplayedJson:
    text: str
    cut: bool


def _display(data: bytes | msgspec.Raw) -> DisplayedJson:
    data = unescape_keys(bytes(data))
    if len(data) <= _MAX_SHOWN:
        data = msgspec.json.format(data, indent=2 if len(data) > 60 else 0)
    return DisplayedJson(data[:_MAX_SHOWN].decode(errors="ignore"), len(data) > _MAX_SHOWN)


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
        "steps": metadata.of(StepMetadata).finished,
        "is_callback": bool(of_batch.callback_of),
        "arguments": arguments,
        "result": result,
        "unreadable": unreadable,
        "batch": batch,
        **_related_jobs(app, row, metadata),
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

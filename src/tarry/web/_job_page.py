"""What the page of one job shows beyond its status: its data, and its place in a flow."""

import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec

from tarry._app import App
from tarry._errors import DecryptionFailed, InvalidArgument, JobNotFound
from tarry._jobs.features import dependencies
from tarry._jobs.notes import Notes
from tarry._jobs.status import status_of, visible_arguments
from tarry._stores.contract import JobRow

MOST_RELATIVES = 25
_MOST_SHOWN = 20_000


@dataclass
class Shown:
    text: str
    cut: bool


def _shown(data: bytes | msgspec.Raw) -> Shown:
    data = bytes(data)
    if len(data) <= _MOST_SHOWN:
        data = msgspec.json.format(data, indent=2 if len(data) > 60 else 0)
    return Shown(data[:_MOST_SHOWN].decode(errors="ignore"), len(data) > _MOST_SHOWN)


def describe(app: App, row: JobRow) -> dict[str, Any]:
    engine, notes = app._engine, Notes.load(row.notes)
    arguments, result, unreadable, batch = {}, None, None, None
    try:
        stored = visible_arguments(engine, row).items()
        arguments = {name: None if value is None else _shown(value) for name, value in stored}
        result = row.result and _shown(engine.core.cipher.open(row.result))
    except (DecryptionFailed, InvalidArgument, msgspec.DecodeError) as error:
        unreadable = str(error)
    if batch_id := notes.batch or notes.callback_of:
        with contextlib.suppress(JobNotFound):
            batch = app.find_batch(batch_id).status()
    return {
        "job": status_of(engine, msgspec.structs.replace(row, result=None)),
        "notes": notes,
        "arguments": arguments,
        "result": result,
        "unreadable": unreadable,
        "batch": batch,
        **_relatives(app, row, notes),
    }


def _relatives(app: App, row: JobRow, notes: Notes) -> dict[str, Any]:
    store, before, after = app._core.store, list(dict.fromkeys(notes.after)), []
    if notes.followers:
        prefix = dependencies._edges(row.id)
        edges = store.scan(prefix, MOST_RELATIVES, values=False)
        after = [edge.key.removeprefix(prefix) for edge in edges]
    rows = store.get([*before[:MOST_RELATIVES], *after]) if before or after else {}
    upstream = [rows[job_id] for job_id in before if job_id in rows]
    downstream = [rows[job_id] for job_id in after if job_id in rows]
    return {
        "upstream": upstream,
        "upstream_more": len(before) - len(upstream),
        "downstream": downstream,
        "downstream_more": notes.followers - len(downstream),
    }

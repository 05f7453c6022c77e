"""What a job's owner may see of it. The views of every web framework use this."""

import asyncio
import mimetypes
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from tarry._app import App
from tarry._codec import without_mark
from tarry._core.checks import moment
from tarry._errors import FileGone, InvalidArgument, JobNotFound, StoreUnavailable
from tarry._files.file import File
from tarry._jobs.features.file_refs import FileMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.status import Progress, result_of
from tarry._stores.contract import FINAL, JobRow, State

Owner = str | int | None

_POLL_INTERVAL = 0.25
# After this many polls with no change, a stream sends a comment. That keeps proxies from closing
# the stream, and shows whether the client is still there.
_KEEP_ALIVE_POLLS = 60

HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
STREAM_HEADERS = HEADERS | {"X-Accel-Buffering": "no"}
_ERRORS = {State.FAILED: "The job failed.", State.CANCELLED: "The job was cancelled."}


class JsonReply(NamedTuple):
    status: int
    body: bytes  # JSON
    final: bool = True  # the reply will not change


_NO_JOB = JsonReply(404, b'{"error":"There is no such job."}')
_NO_FILE = JsonReply(404, b'{"error":"The job has no file."}')
_NOT_READY = JsonReply(409, b'{"error":"The job has not ended yet."}', final=False)
_UNAVAILABLE = JsonReply(503, b'{"error":"Try again in a moment."}', final=False)


def _find(app: App, job_id: str, owner: Owner) -> JobRow | JsonReply:
    if owner is None:  # otherwise an anonymous visitor would own every job with no owner
        return _NO_JOB
    try:
        row = app.job(job_id)._row()
    except JobNotFound:
        return _NO_JOB
    except StoreUnavailable:
        return _UNAVAILABLE
    return row if row.owner == str(owner) else _NO_JOB


def status(app: App, job_id: str, owner: Owner, show_result: bool) -> JsonReply:
    row = _find(app, job_id, owner)
    if isinstance(row, JsonReply):
        return row
    shown: dict[str, object] = {
        "id": row.id,
        "state": row.state,
        "ended": row.state in FINAL,
        "progress": None,
        "error": _ERRORS.get(row.state),
    }
    for name in ("enqueued_at", "started_at", "finished_at"):
        shown[name] = moment(at) if (at := getattr(row, name)) else None
    if reached := JobMetadata.load(row.metadata).progress:
        progress = Progress(*reached)
        shown["progress"] = msgspec.to_builtins(progress) | {"fraction": progress.fraction}
    if show_result:
        shown["result"] = msgspec.Raw(without_mark(app._core.cipher.open(row.result or b"null")))
    return JsonReply(200, msgspec.json.encode(shown), row.state in FINAL)


class _EventEncoder:
    """Turns a series of replies into server-sent events, one for each change."""

    def __init__(self) -> None:
        self._last, self._unchanged_polls = b"", 0

    def encode(self, reply: JsonReply) -> bytes:
        if reply is not _UNAVAILABLE and reply.body != self._last:
            self._last, self._unchanged_polls = reply.body, 0
            return b"data: %b\n\n" % reply.body
        self._unchanged_polls += 1
        return b"" if self._unchanged_polls % _KEEP_ALIVE_POLLS else b":\n\n"


def events(
    reply: JsonReply, app: App, job_id: str, owner: Owner, show_result: bool
) -> Iterator[bytes]:
    """Yield `reply` as an event, and then each change until the job ends."""
    encoder = _EventEncoder()
    while True:
        if event := encoder.encode(reply):
            yield event
        if reply.final:
            return
        time.sleep(_POLL_INTERVAL)
        reply = status(app, job_id, owner, show_result)


async def aevents(
    reply: JsonReply, app: App, job_id: str, owner: Owner, show_result: bool
) -> AsyncIterator[bytes]:
    encoder = _EventEncoder()
    while True:
        if event := encoder.encode(reply):
            yield event
        if reply.final:
            return
        await asyncio.sleep(_POLL_INTERVAL)
        reply = await app._core.offload(status, app, job_id, owner, show_result)


def download(app: App, job_id: str, owner: Owner) -> File | JsonReply:
    row = _find(app, job_id, owner)
    if isinstance(row, JsonReply):
        return row
    if row.state not in FINAL:
        return _NOT_READY
    file = result_of(app._engine, row)
    if row.task not in app._engine.tasks:  # so the type of its result is unknown
        with suppress(InvalidArgument):
            file = app._core.codec.value(File).decode(msgspec.json.encode(file), "the result")
    if (
        not isinstance(file, File)
        or file.id not in JobMetadata.load(row.metadata).of(FileMetadata).ids
    ):
        return _NO_FILE
    try:
        file.open().close()  # check now, while the reply can still be an error
    except FileGone:
        return _NO_FILE
    except StoreUnavailable:
        return _UNAVAILABLE
    return file


def download_headers(file: File) -> dict[str, str]:
    kind, compression = mimetypes.guess_type(f"file.{file.name.rpartition('.')[2]}")
    return HEADERS | {
        "Content-Type": kind if kind and not compression else "application/octet-stream",
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
    }

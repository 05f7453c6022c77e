"""What the user who owns a job may see of it, whatever the web framework."""

import asyncio
import mimetypes
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from tarry._app import App
from tarry._core.checks import moment
from tarry._errors import FileGone, InvalidArgument, JobNotFound, StoreUnavailable
from tarry._files.file import File
from tarry._jobs.notes import Notes
from tarry._jobs.status import Progress, result_of
from tarry._stores.contract import FINAL, JobRow, State

Owner = str | int | None

_POLL = 0.25
_QUIET_POLLS = 60  # then a comment, so that proxies keep the stream and a lost client is noticed

HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
STREAM_HEADERS = HEADERS | {"X-Accel-Buffering": "no"}
_ERRORS = {State.FAILED: "The job failed.", State.CANCELLED: "The job was cancelled."}


class Answer(NamedTuple):
    status: int
    body: bytes  # JSON
    final: bool = True  # asking again would give the same


_NO_JOB = Answer(404, b'{"error":"There is no such job."}')
_NO_FILE = Answer(404, b'{"error":"The job has no file."}')
_NOT_READY = Answer(409, b'{"error":"The job has not ended yet."}', final=False)
_UNAVAILABLE = Answer(503, b'{"error":"Try again in a moment."}', final=False)


def _find(app: App, job_id: str, owner: Owner) -> JobRow | Answer:
    if owner is None:  # or an anonymous visitor would own every job that has no owner
        return _NO_JOB
    try:
        row = app.job(job_id)._row()
    except JobNotFound:
        return _NO_JOB
    except StoreUnavailable:
        return _UNAVAILABLE
    return row if row.owner == str(owner) else _NO_JOB


def status(app: App, job_id: str, owner: Owner, show_result: bool) -> Answer:
    row = _find(app, job_id, owner)
    if isinstance(row, Answer):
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
    if reached := Notes.load(row.notes).progress:
        progress = Progress(*reached)
        shown["progress"] = msgspec.to_builtins(progress) | {"fraction": progress.fraction}
    if show_result:
        shown["result"] = msgspec.Raw(app._core.cipher.open(row.result or b"null"))
    return Answer(200, msgspec.json.encode(shown), row.state in FINAL)


class _Changes:
    """Turns a series of answers into server-sent events, one for each change."""

    def __init__(self) -> None:
        self._last, self._quiet = b"", 0

    def of(self, answer: Answer) -> bytes:
        if answer is not _UNAVAILABLE and answer.body != self._last:
            self._last, self._quiet = answer.body, 0
            return b"data: %b\n\n" % answer.body
        self._quiet += 1
        return b"" if self._quiet % _QUIET_POLLS else b":\n\n"


def events(
    answer: Answer, app: App, job_id: str, owner: Owner, show_result: bool
) -> Iterator[bytes]:
    """`answer`, and then each change until the job ends."""
    changes = _Changes()
    while True:
        if event := changes.of(answer):
            yield event
        if answer.final:
            return
        time.sleep(_POLL)
        answer = status(app, job_id, owner, show_result)


async def aevents(
    answer: Answer, app: App, job_id: str, owner: Owner, show_result: bool
) -> AsyncIterator[bytes]:
    changes = _Changes()
    while True:
        if event := changes.of(answer):
            yield event
        if answer.final:
            return
        await asyncio.sleep(_POLL)
        answer = await app._core.offload(status, app, job_id, owner, show_result)


def download(app: App, job_id: str, owner: Owner) -> File | Answer:
    row = _find(app, job_id, owner)
    if isinstance(row, Answer):
        return row
    if row.state not in FINAL:
        return _NOT_READY
    file = result_of(app._engine, row)
    if row.task not in app._engine.tasks:  # so nothing here says what its result is
        with suppress(InvalidArgument):
            file = app._core.codec.value(File).decode(msgspec.json.encode(file), "the result")
    if not isinstance(file, File):
        return _NO_FILE
    try:
        file.open().close()  # now, while the answer can still be an error
    except FileGone:
        return _NO_FILE
    except StoreUnavailable:
        return _UNAVAILABLE
    return file


def download_headers(file: File) -> dict[str, str]:
    kind, packed = mimetypes.guess_type(f"file.{file.name.rpartition('.')[2]}")
    return HEADERS | {
        "Content-Type": kind if kind and not packed else "application/octet-stream",
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
    }

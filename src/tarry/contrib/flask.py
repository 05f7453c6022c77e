"""Flask: carry the request's user, and show users their own jobs."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from flask import Blueprint, Flask, Response, current_app, request

from tarry._app import App
from tarry.contrib import _owned
from tarry.contrib._owned import Answer, Owner

__all__ = ["carry", "job_download", "job_events", "job_status"]


def carry(site: Flask | Blueprint, variable: ContextVar[Any], source: Callable[[], Any]) -> None:
    """Set `variable` for each request to what `source` gives. Call it after your login hooks."""
    key = f"tarry.token.{id(variable)}"

    @site.before_request
    def enter() -> None:
        if (value := current_app.ensure_sync(source)()) is not None:
            request.environ.setdefault(key, variable.set(value))

    @site.teardown_request
    def leave(_: BaseException | None) -> None:
        # The server's thread, and with it the context, goes on to someone else's request.
        if token := request.environ.pop(key, None):
            variable.reset(token)


def _json(answer: Answer) -> Response:
    return Response(answer.body, answer.status, _owned.HEADERS, "application/json")


def job_status(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
    """The job's state and progress as JSON. Someone else's job looks like no job: 404."""
    return _json(_owned.status(app, job_id, owner, show_result))


def job_events(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
    """What `job_status` gives, as a server-sent event at each change until the job ends."""
    question = (app, job_id, owner, show_result)
    if (first := _owned.status(*question)).status != 200:
        return _json(first)
    events = _owned.events(first, *question)
    return Response(events, 200, _owned.STREAM_HEADERS, "text/event-stream")


def job_download(app: App, job_id: str, *, owner: Owner) -> Response:
    """The `File` that the job returned, streamed as an attachment. 409 until the job has ended."""
    file = _owned.download(app, job_id, owner)
    if isinstance(file, Answer):
        return _json(file)
    return Response(file.chunks(), headers=_owned.download_headers(file))

"""Flask: carry the request's user, and show users their own jobs."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from flask import Blueprint, Flask, Response, current_app, request

from tarry._app import App
from tarry.contrib import _job_views
from tarry.contrib._job_views import JsonReply, Owner

__all__ = ["carry", "job_download", "job_events", "job_status"]


def carry(site: Flask | Blueprint, variable: ContextVar[Any], source: Callable[[], Any]) -> None:
    """Set a context variable for each request.

    Call this after you register the hooks that log the user in. Register the variable with
    `app.carry` too, so that the request's jobs get its value.

    Args:
        site: The Flask app or blueprint.
        variable: The variable to set until the request ends. It stays unset if the value is None.
        source: A function, sync or async, that takes no arguments and returns the value.

    Example:
        carry(site, current_user, lambda: session.get("user"))
    """
    key = f"tarry.token.{id(variable)}"

    @site.before_request
    def enter() -> None:
        if (value := current_app.ensure_sync(source)()) is not None:
            request.environ.setdefault(key, variable.set(value))

    @site.teardown_request
    def leave(_: BaseException | None) -> None:
        # The server will use this thread and its context for another user's request.
        if token := request.environ.pop(key, None):
            variable.reset(token)


def _json(reply: JsonReply) -> Response:
    return Response(reply.body, reply.status, _job_views.HEADERS, "application/json")


def job_status(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
    """Respond with a job's state and progress, as JSON.

    Args:
        app: The app that has the job.
        job_id: The job's id.
        owner: Who is asking. This must be the `owner` that the job was enqueued with.
        show_result: If true, the JSON includes the job's result.

    Returns:
        The response. Its status is 404 if the job doesn't exist or has another owner, and 503 if
        the store is down.

    Example:
        @site.get("/exports/<id>")
        def status(id):
            return job_status(app, id, owner=current_user.get(None))
    """
    return _json(_job_views.status(app, job_id, owner, show_result))


def job_events(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
    """Stream the JSON of `job_status` as server-sent events, one for each change.

    The stream ends when the job ends. Under WSGI, an open stream holds one of the server's threads.

    Args:
        app: The app that has the job.
        job_id: The job's id.
        owner: Who is asking. This must be the `owner` that the job was enqueued with.
        show_result: If true, the JSON includes the job's result.

    Returns:
        The streaming response, or the same 404 or 503 as `job_status`.
    """
    query = (app, job_id, owner, show_result)
    if (first := _job_views.status(*query)).status != 200:
        return _json(first)
    events = _job_views.events(first, *query)
    return Response(events, 200, _job_views.STREAM_HEADERS, "text/event-stream")


def job_download(app: App, job_id: str, *, owner: Owner) -> Response:
    """Stream the `File` that a job returned, as an attachment.

    Args:
        app: The app that has the job.
        job_id: The job's id.
        owner: Who is asking. This must be the `owner` that the job was enqueued with.

    Returns:
        The response. Its status is 409 until the job has ended, and 503 if the store is down. It
        is 404 if the job doesn't exist, has another owner, or has no file.
    """
    file = _job_views.download(app, job_id, owner)
    if isinstance(file, JsonReply):
        return _json(file)
    return Response(file.chunks(), headers=_job_views.download_headers(file))

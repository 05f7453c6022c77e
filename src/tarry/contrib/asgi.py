"""FastAPI and Starlette: carry the request's user, and show users their own jobs."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tarry._app import App
from tarry.contrib import _job_views
from tarry.contrib._job_views import JsonReply, Owner

__all__ = ["CarryMiddleware", "carry", "job_download", "job_events", "job_status"]


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = None if value is None else variable.set(value)
    try:
        yield
    finally:
        if token:
            variable.reset(token)


def carry(variable: ContextVar[Any], source: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a FastAPI dependency, so that its value is also set in a context variable.

    A sync dependency cannot set the variable itself, because FastAPI runs it in a copy of the
    request's context. Register the variable with `app.carry` too.

    Args:
        variable: The variable to set until the request ends. It stays unset if the value is None.
        source: The dependency that gives the value.

    Returns:
        A dependency that gives the same value as `source`.

    Example:
        User = Annotated[int, Depends(carry(current_user, logged_in))]
    """
    from fastapi import Depends

    async def carried(value: Any = Depends(source)) -> AsyncIterator[Any]:
        with _set(variable, value):
            yield value

    return carried


class CarryMiddleware:
    """ASGI middleware that sets a context variable for each request.

    Register the variable with `app.carry` too, so that the request's jobs get its value.

    Args:
        app: The ASGI app to wrap.
        variable: The variable to set until the request ends. It stays unset if the value is None.
        source: A function, sync or async, that takes the request and returns the value.

    Example:
        Middleware(CarryMiddleware, current_user, lambda request: request.session.get("user"))
    """

    def __init__(
        self, app: ASGIApp, variable: ContextVar[Any], source: Callable[[HTTPConnection], Any]
    ) -> None:
        self._app, self._variable, self._source = app, variable, source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection, with the variable set."""
        value = None
        if scope["type"] != "lifespan":
            request = HTTPConnection(scope)
            if inspect.iscoroutinefunction(self._source):
                value = self._source(request)
            else:
                value = await run_in_threadpool(self._source, request)
        with _set(self._variable, await value if inspect.isawaitable(value) else value):
            await self._app(scope, receive, send)


def _json(reply: JsonReply) -> Response:
    return Response(reply.body, reply.status, _job_views.HEADERS, "application/json")


async def job_status(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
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
        @api.get("/exports/{id}")
        async def status(id: str, user: User):
            return await job_status(app, id, owner=user)
    """
    return _json(await app._core.offload(_job_views.status, app, job_id, owner, show_result))


async def job_events(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
    """Stream the JSON of `job_status` as server-sent events, one for each change.

    The stream ends when the job ends.

    Args:
        app: The app that has the job.
        job_id: The job's id.
        owner: Who is asking. This must be the `owner` that the job was enqueued with.
        show_result: If true, the JSON includes the job's result.

    Returns:
        The streaming response, or the same 404 or 503 as `job_status`.
    """
    query = (app, job_id, owner, show_result)
    if (first := await app._core.offload(_job_views.status, *query)).status != 200:
        return _json(first)
    events = _job_views.aevents(first, *query)
    return StreamingResponse(events, 200, _job_views.STREAM_HEADERS, "text/event-stream")


async def job_download(app: App, job_id: str, *, owner: Owner) -> Response:
    """Stream the `File` that a job returned, as an attachment.

    Args:
        app: The app that has the job.
        job_id: The job's id.
        owner: Who is asking. This must be the `owner` that the job was enqueued with.

    Returns:
        The response. Its status is 409 until the job has ended, and 503 if the store is down. It
        is 404 if the job doesn't exist, has another owner, or has no file.
    """
    file = await app._core.offload(_job_views.download, app, job_id, owner)
    if isinstance(file, JsonReply):
        return _json(file)
    return StreamingResponse(file.achunks(), headers=_job_views.download_headers(file))

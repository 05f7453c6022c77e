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
from tarry.contrib import _owned
from tarry.contrib._owned import Answer, Owner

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
    """A FastAPI dependency that gives the value of the dependency `source`, and sets `variable`.

    A sync dependency cannot do that itself: it runs in a copy of the request's context.
    """
    from fastapi import Depends

    async def carried(value: Any = Depends(source)) -> AsyncIterator[Any]:
        with _set(variable, value):
            yield value

    return carried


class CarryMiddleware:
    """Sets `variable` for each request to what `source`, sync or async, gives for it."""

    def __init__(
        self, app: ASGIApp, variable: ContextVar[Any], source: Callable[[HTTPConnection], Any]
    ) -> None:
        self._app, self._variable, self._source = app, variable, source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        value = None
        if scope["type"] != "lifespan":
            request = HTTPConnection(scope)
            if inspect.iscoroutinefunction(self._source):
                value = self._source(request)
            else:
                value = await run_in_threadpool(self._source, request)
        with _set(self._variable, await value if inspect.isawaitable(value) else value):
            await self._app(scope, receive, send)


def _json(answer: Answer) -> Response:
    return Response(answer.body, answer.status, _owned.HEADERS, "application/json")


async def job_status(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
    """The job's state and progress as JSON. Someone else's job looks like no job: 404."""
    return _json(await app._core.offload(_owned.status, app, job_id, owner, show_result))


async def job_events(app: App, job_id: str, *, owner: Owner, show_result: bool = False) -> Response:
    """What `job_status` gives, as a server-sent event at each change until the job ends."""
    question = (app, job_id, owner, show_result)
    if (first := await app._core.offload(_owned.status, *question)).status != 200:
        return _json(first)
    events = _owned.aevents(first, *question)
    return StreamingResponse(events, 200, _owned.STREAM_HEADERS, "text/event-stream")


async def job_download(app: App, job_id: str, *, owner: Owner) -> Response:
    """The `File` that the job returned, streamed as an attachment. 409 until the job has ended."""
    file = await app._core.offload(_owned.download, app, job_id, owner)
    if isinstance(file, Answer):
        return _json(file)
    return StreamingResponse(file.achunks(), headers=_owned.download_headers(file))

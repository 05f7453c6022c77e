"""The ASGI application. Every request passes the same checks here before any handler sees it."""

import logging
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from tarry._app import App
from tarry._codec import MAX_BYTES
from tarry._core.checks import printable
from tarry._errors import ConfigError, TarryError
from tarry.web import (
    _api,
    _job_list,
    _job_page,
    _metrics,
    _openapi,
    _pages,
    _rendering,
    _reports,  # noqa: F401 (it adds its routes to those of _api)
    _schedule_pages,
    _sharing,  # noqa: F401 (it adds its routes to those of _api and _pages)
    _task_pages,
)
from tarry.web._auth import Auth, TokenAuth, authenticator, refuse_cross_origin
from tarry.web._http import (
    NAME_IN_QUERY,
    HttpError,
    decode_body,
    json_response,
    read_body,
    read_query,
    root_of,
)
from tarry.web._rendering import Page
from tarry.web._routes import EmptyQuery, Route, Routes
from tarry.web._tokens import User

audit = logging.getLogger("tarry.audit")

MAX_BODY = 2 * MAX_BYTES  # room for the largest arguments, with spaces and escapes
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _rendering.POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

_own = Routes()


@_own.get("/api/openapi.json")
def openapi(app: App) -> Response:
    return json_response(_openapi.document(_api.ROUTES))


@_own.get("/metrics")
def metrics(app: App) -> Response:
    return Response(_metrics.of_cluster(app), media_type=_metrics.CONTENT_TYPE)


@_own.get("/static/{name:path}")
def static(app: App, name: str) -> Response:
    return _rendering.asset(name)


ROUTES = [
    *_own,
    *_pages.ROUTES,
    *_job_list.ROUTES,
    *_job_page.ROUTES,
    *_task_pages.ROUTES,
    *_schedule_pages.ROUTES,
    *_api.ROUTES,
]


class WebApplication:
    def __init__(self, app: App, auth: Auth) -> None:
        if not isinstance(app, App):
            raise ConfigError(f"the dashboard shows a tarry.App, got a {type(app).__name__}")
        self._app, self._auth = app, authenticator(auth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for step in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{step}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            response = await self._answer(Request(scope, receive))
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)
            if scope["method"] == "HEAD":
                response.body = b""
            await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        path, user = _own_path(request.scope), None
        reads = request.method in ("GET", "HEAD")
        try:
            if reads and path == "/healthz":
                return PlainTextResponse("ok\n")
            if not reads:
                refuse_cross_origin(request)
            if isinstance(self._auth, TokenAuth) and request.method == "POST":
                if path == "/login":
                    return await self._auth.sign_in(request)
                if path == "/logout":
                    return self._auth.sign_out(request)
            user = await self._auth.identify(request)
            if user is None:
                raise HttpError(401, "sign in first, or send a token")
            route, variables = _match("GET" if reads else request.method, path)
            if reads:
                return await self._serve(request, user, route, variables)
            return await self._change(request, user, route, variables)
        except HttpError as error:
            return self._error_response(request, user, error)

    async def _change(
        self, request: Request, user: User, route: Route, variables: dict[str, Any]
    ) -> Response:
        status, location = 500, None
        try:
            if user.role != "write":
                raise HttpError(403, "this needs the write role")
            response = await self._serve(request, user, route, variables)
            status, location = response.status_code, response.headers.get("location")
            return response
        except HttpError as error:
            status = error.status
            raise
        finally:
            query = request.scope["query_string"].decode("latin-1")
            action = _own_path(request.scope) + (query and f"?{query}")
            client = request.client.host if request.client else "an unknown address"
            fields = {"user": user.name, "client": client, "action": action, "status": status}
            line = f"{user.name} at {client}: POST {action}: {status} {location or ''}"
            audit.info("%s", printable(line.rstrip()), extra=fields)

    async def _serve(
        self, request: Request, user: User, route: Route, variables: dict[str, Any]
    ) -> Response:
        params = request.query_params.multi_items()
        if variables.get("name") == NAME_IN_QUERY and "name" in request.query_params:
            variables["name"] = request.query_params["name"]
            params.remove(("name", variables["name"]))
        query = read_query(params, route.query, strict=route in _api.ROUTES)
        if route.query is not EmptyQuery:
            variables["query"] = query
        body = b""
        if route.method == "POST":
            body = await read_body(request, MAX_BODY if route.body else 0)

        def handle() -> Response:
            if route.body:
                variables["body"] = decode_body(body, route.body)
            try:
                answer = route.handler(self._app, **variables)
            except TarryError as error:
                raise HttpError.of(error) from None
            if isinstance(answer, Page):
                return self._render(request, user, answer)
            response = answer if isinstance(answer, Response) else json_response(answer)
            if isinstance(answer, _api.Enqueued):
                response.status_code = 200 if answer.duplicate else 201
                response.headers["location"] = f"/api/jobs/{answer.id}"
            if "location" in response.headers:
                response.headers["location"] = root_of(request) + response.headers["location"]
            return response

        return await run_in_threadpool(handle)

    def _render(self, request: Request, user: User, page: Page) -> Response:
        return _rendering.render(
            page,
            root=root_of(request),
            path=_own_path(request.scope),
            namespace=self._app._core.namespace,
            can_write=user.role == "write",
            has_tokens=isinstance(self._auth, TokenAuth),
        )

    def _error_response(self, request: Request, user: User | None, error: HttpError) -> Response:
        path, by_token = _own_path(request.scope), isinstance(self._auth, TokenAuth)
        if request.method != "GET" or path.startswith(("/api/", "/metrics")):
            response = json_response(error.problem)
        elif user:
            page = Page("error", status=error.status, message=error.problem.error)
            response = self._render(request, user, page)
        else:
            response = _rendering.sign_in_page(root_of(request), by_token)
        response.status_code = error.status
        response.headers.update(error.headers)
        if error.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _own_path(scope: Scope) -> str:
    """The path below the mount point. Servers differ on whether `path` includes that."""
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    return (path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path) or "/"


def _match(method: str, path: str) -> tuple[Route, dict[str, Any]]:
    path = path.rstrip("/") or "/"
    matches = [(route, found) for route in ROUTES if (found := route.pattern.fullmatch(path))]
    for route, found in matches:
        if route.method == method:
            return route, found.groupdict()
    if matches:
        allowed = ", ".join(sorted({route.method for route, _ in matches}))
        raise HttpError(405, f"this route takes {allowed}", headers={"Allow": allowed})
    raise HttpError(404, "there is nothing at this address")

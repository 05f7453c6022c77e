"""The dashboard under a Django URL, behind Django's own middleware, on WSGI and ASGI alike."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.db.transaction import non_atomic_requests
from django.http import HttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt

from tarry import web
from tarry.contrib.django._setup import project_app
from tarry.contrib.django._user import user_of

_PART = 1 << 16


def dashboard(*, auth: str | Mapping[str, Any] | Callable[[Any], Any]) -> Any:
    """The dashboard and the HTTP API, as in `path("tarry/", dashboard(auth=role_of))`.

    `auth` is a function from Django's request to "read", "write" or None, or else tokens.
    """

    async def granted(request: Any) -> Any:
        return request.scope["tarry.grant"]

    @cache  # at the first visit, so that no management command waits for Starlette's import
    def site() -> Any:
        return web.asgi(project_app(), auth=granted if callable(auth) else auth)

    @csrf_exempt  # the dashboard refuses other origins itself
    @non_atomic_requests
    def view(request: Any, rest: str) -> HttpResponse:
        scope = _scope(request, rest)
        if callable(auth):
            grant = (async_to_sync(auth) if iscoroutinefunction(auth) else auth)(request)
            if isinstance(grant, str) and (user := user_of(request)):
                grant = (grant, user.get_username())  # for the audit log
            scope["tarry.grant"] = grant
        return async_to_sync(_answer)(site(), scope, request)

    if not callable(auth):
        view.login_required = False  # a token's holder needs no account
    return include(
        [path("", view, {"rest": ""}, name="tarry-dashboard"), path("<path:rest>", view)]
    )


def _scope(request: Any, rest: str) -> dict[str, Any]:
    return {
        "type": "http",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": request.path.removesuffix(rest).rstrip("/"),
        "query_string": request.META.get("QUERY_STRING", "").encode(errors="replace"),
        "client": (request.META.get("REMOTE_ADDR", ""), 0),
        "headers": [
            (name.lower().encode("latin-1"), value.encode("latin-1"))
            for name, value in {**request.headers, "Host": request.get_host()}.items()
        ],
    }


async def _answer(site: Any, scope: dict[str, Any], request: Any) -> HttpResponse:
    response = HttpResponse()
    del response["Content-Type"]

    async def receive() -> dict[str, Any]:
        part = request.read(_PART)  # it may block, but under WSGI this loop serves nobody else
        return {"type": "http.request", "body": part, "more_body": bool(part)}

    async def send(message: dict[str, Any]) -> None:
        response.status_code = message.get("status", response.status_code)
        for name, value in message.get("headers", ()):
            if name == b"set-cookie":
                response.cookies.load(value.decode("latin-1"))
            else:
                response[name.decode("latin-1")] = value.decode("latin-1")
        response.write(message.get("body", b""))

    await site(scope, receive, send)
    return response

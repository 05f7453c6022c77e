"""The dashboard under a Django URL, behind Django's own middleware, on WSGI and ASGI alike."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.contrib.auth.decorators import login_not_required
from django.db.transaction import non_atomic_requests
from django.http import HttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt

from tarry import web
from tarry.contrib.django._setup import project_app
from tarry.contrib.django._user import user_of

_READ_SIZE = 1 << 16


def dashboard(*, auth: str | Mapping[str, Any] | Callable[[Any], Any]) -> Any:
    """Make the URL patterns of the dashboard and the HTTP API. This needs the extra `web`.

    Args:
        auth: A function, sync or async, that takes Django's request and returns "read", "write"
            or None. It may instead be tokens, as for `tarry.web.asgi`.

    Returns:
        Patterns to give to `path()`. The first page has the URL name "tarry-dashboard".

    Example:
        def role_of(request):
            return "write" if request.user.is_superuser else None

        urlpatterns = [path("tarry/", dashboard(auth=role_of))]
    """

    async def granted(request: Any) -> Any:
        return request.scope["tarry.grant"]

    @cache  # made at the first visit, so that management commands don't import Starlette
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
        return async_to_sync(_call_asgi)(site(), scope, request)

    if not callable(auth):
        view = login_not_required(view)  # a client with a token needs no account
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


async def _call_asgi(site: Any, scope: dict[str, Any], request: Any) -> HttpResponse:
    response = HttpResponse()
    del response["Content-Type"]

    async def receive() -> dict[str, Any]:
        part = request.read(_READ_SIZE)  # this may block, but under WSGI the loop has no other work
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

"""The dashboard, the HTTP API and the metrics, to mount under any path."""

from typing import TYPE_CHECKING, cast

from tarry.web._extra import needs_extra

if TYPE_CHECKING:
    from wsgiref.types import WSGIApplication

    from starlette.types import ASGIApp

    from tarry._app import App
    from tarry.web._auth import Auth

__all__ = ["asgi", "wsgi"]


def asgi(app: "App", *, auth: "Auth") -> "ASGIApp":
    """An ASGI application that serves the dashboard and the HTTP API of `app`.

    `auth` is a token that may do everything, a dict from tokens to roles, or a function (sync or
    async) from a Starlette `Request` to a role, or to None to refuse it. A role is "read" or
    "write", or a pair of one and the name by which to log the caller.
    """
    with needs_extra("the dashboard"):
        from tarry.web._site import Site

    return Site(app, auth)


def wsgi(app: "App", *, auth: "Auth") -> "WSGIApplication":
    """`asgi`, for a WSGI server. `auth` finds the environ at `request.scope["wsgi_environ"]`."""
    with needs_extra("the dashboard"):
        import a2wsgi

    return cast("WSGIApplication", a2wsgi.ASGIMiddleware(asgi(app, auth=auth)))  # type: ignore[arg-type]

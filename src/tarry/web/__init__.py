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
    """Return an ASGI application that serves the dashboard, the HTTP API and the metrics.

    Args:
        app: The app whose store it shows.
        auth: Who may use it. One of: a token that may do everything; a dict from tokens to roles;
            or a function, sync or async, that takes a Starlette `Request` and returns a role,
            or None to refuse the request. A role is "read" or "write", or a pair of one of
            those and the user's name for the audit log.

    Raises:
        ConfigError: `auth` is not valid, or the extra [web] is not installed.

    Example:
        api.mount("/tarry", tarry.web.asgi(app, auth=os.environ["TARRY_TOKEN"]))
    """
    with needs_extra("the dashboard"):
        from tarry.web._application import WebApplication

    return WebApplication(app, auth)


def wsgi(app: "App", *, auth: "Auth") -> "WSGIApplication":
    """Return the same application as `asgi`, for a WSGI server.

    Args:
        app: The app whose store it shows.
        auth: As for `asgi`. A function finds the WSGI environ at `request.scope["wsgi_environ"]`.

    Raises:
        ConfigError: `auth` is not valid, or the extra [web] is not installed.
    """
    with needs_extra("the dashboard"):
        import a2wsgi

    return cast("WSGIApplication", a2wsgi.ASGIMiddleware(asgi(app, auth=auth)))  # type: ignore[arg-type]

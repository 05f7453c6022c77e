"""Authentication, and the check against cross-origin requests."""

import hashlib
import inspect
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import parse_qs

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from tarry._errors import ConfigError
from tarry.web._http import HttpError, read_body, root_of
from tarry.web._tokens import SESSION_SECONDS, Grant, Tokens, User, user_of

Auth = str | Mapping[str, Grant] | Callable[[Request], Grant | Awaitable[Grant | None] | None]


class TokenAuth:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def identify(self, request: Request) -> User | None:
        user = self._tokens.user_of_header(request.headers.get("authorization", ""))
        return user or self._tokens.user_of_session(request.cookies.get(_cookie(request), ""))

    async def sign_in(self, request: Request) -> Response:
        form = parse_qs((await read_body(request, 4096)).decode(errors="replace"))
        token = form.get("token", [""])[0]
        if self._tokens.user_of_token(token) is None:
            raise HttpError(401, "that is not a token of this dashboard", "token")
        return _with_session(request, self._tokens.open_session(token), SESSION_SECONDS)

    def sign_out(self, request: Request) -> Response:
        return _with_session(request, "", 0)


def _cookie(request: Request) -> str:
    """Cookies ignore ports, so two dashboards on one host need different names."""
    place = request.headers.get("host", "") + root_of(request)
    return f"tarry_{hashlib.sha256(place.encode()).hexdigest()[:8]}"


def _with_session(request: Request, session: str, seconds: int) -> Response:
    response = Response(status_code=204)
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "")[:6] == "https:"
    path = root_of(request) or "/"
    response.set_cookie(
        _cookie(request), session, seconds, path=path, secure=secure, httponly=True, samesite="lax"
    )
    return response


class FunctionAuth:
    def __init__(self, function: Callable[[Request], object]) -> None:
        self._function = function

    async def identify(self, request: Request) -> User | None:
        if inspect.iscoroutinefunction(self._function):
            grant: object = self._function(request)
        else:
            grant = await run_in_threadpool(self._function, request)
        grant = await grant if inspect.isawaitable(grant) else grant
        return None if grant is None or grant is False else user_of(grant, "an unnamed user")


def authenticator(auth: Auth) -> TokenAuth | FunctionAuth:
    if callable(auth):
        return FunctionAuth(auth)
    if isinstance(auth, str):
        return TokenAuth(Tokens({auth: "write"}))
    if isinstance(auth, Mapping) and auth:
        return TokenAuth(Tokens(auth))
    raise ConfigError(
        "auth must be a token, a dict from tokens to roles, or a function of the request"
    )


def refuse_cross_origin(request: Request) -> None:
    """Browsers send a request's origin, and a page cannot forge it. Scripts send none."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:  # it is sent only to HTTPS and loopback addresses
        foreign = site not in ("same-origin", "none")
    else:
        host = request.headers.get("host", "").lower()
        foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
    if foreign:
        raise HttpError(
            403,
            "a page of another origin may not change anything. A proxy must forward Host",
        )

"""Who is asking, and whether a browser asks on its user's behalf."""

import hashlib
import inspect
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import parse_qs

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from tarry._errors import ConfigError
from tarry.web._http import Refusal, read_body, root_of
from tarry.web._tokens import SESSION_SECONDS, Grant, Tokens, Visitor, visitor_of

Auth = str | Mapping[str, Grant] | Callable[[Request], Grant | Awaitable[Grant | None] | None]


class TokenAuth:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def identify(self, request: Request) -> Visitor | None:
        visitor = self._tokens.bearer(request.headers.get("authorization", ""))
        return visitor or self._tokens.resume(request.cookies.get(_cookie(request), ""))

    async def sign_in(self, request: Request) -> Response:
        form = parse_qs((await read_body(request, 4096)).decode(errors="replace"))
        token = form.get("token", [""])[0]
        if self._tokens.holder(token) is None:
            raise Refusal(401, "that is not a token of this dashboard", "token")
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

    async def identify(self, request: Request) -> Visitor | None:
        if inspect.iscoroutinefunction(self._function):
            grant: object = self._function(request)
        else:
            grant = await run_in_threadpool(self._function, request)
        grant = await grant if inspect.isawaitable(grant) else grant
        return None if grant is None or grant is False else visitor_of(grant, "an unnamed user")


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
    """Browsers say where a request comes from, and pages cannot forge that. Scripts say nothing."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:  # it is sent only to HTTPS and loopback addresses
        foreign = site not in ("same-origin", "none")
    else:
        host = request.headers.get("host", "").lower()
        foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
    if foreign:
        raise Refusal(
            403, "a page of another origin may not change anything. A proxy must pass on Host"
        )

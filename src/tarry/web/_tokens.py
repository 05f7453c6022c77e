"""Tokens, and the sessions that stand for them in a browser."""

import hmac
import re
import time
from collections.abc import Mapping
from typing import Literal, NamedTuple

from tarry._errors import ConfigError

Role = Literal["read", "write"]
Grant = Role | tuple[Role, str]

SESSION_SECONDS = 7 * 86400
_TOKEN = re.compile(r"[!-~]{16,512}")


class Visitor(NamedTuple):
    role: Role
    name: str


def visitor_of(grant: object, nameless: str) -> Visitor:
    """Anything but a role is an error, so that a truthy value cannot let someone in."""
    match grant:
        case "read" | "write":
            return Visitor(grant, nameless)
        case (("read" | "write") as role, name):
            return Visitor(role, str(name))
    raise ConfigError(
        f'auth must give "read", "write" or a pair of one and a name, got a {type(grant).__name__}'
    )


class Tokens:
    def __init__(self, grants: Mapping[str, Grant]) -> None:
        self._visitors: dict[bytes, Visitor] = {}
        for token, grant in grants.items():
            if not isinstance(token, str) or not _TOKEN.fullmatch(token.strip()):
                raise ConfigError(
                    "a token must be 16 to 512 ASCII characters without spaces. "
                    "Make one with secrets.token_urlsafe(32)"
                )
            self._visitors[token.strip().encode()] = visitor_of(grant, "the token's holder")

    def holder(self, token: str) -> Visitor | None:
        given = token.strip().encode(errors="replace")
        return next((v for t, v in self._visitors.items() if hmac.compare_digest(t, given)), None)

    def bearer(self, authorization: str) -> Visitor | None:
        scheme, _, token = authorization.strip().partition(" ")
        return self.holder(token) if scheme.lower() == "bearer" else None

    def open_session(self, token: str) -> str:
        """Signed with the token, so it reveals none, needs no storage and ends with the token."""
        return _signed(token.strip().encode(), str(int(time.time()) + SESSION_SECONDS)).decode()

    def resume(self, session: str) -> Visitor | None:
        until, given = session.partition(".")[0], session.encode(errors="replace")
        for token, visitor in self._visitors.items():
            if hmac.compare_digest(_signed(token, until), given) and int(until) > time.time():
                return visitor
        return None


def _signed(token: bytes, until: str) -> bytes:
    text = until.encode(errors="replace")
    return text + b"." + hmac.digest(token, b"tarry session " + text, "sha256").hex().encode()

"""Tokens, and the sessions that replace them in a browser."""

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


class User(NamedTuple):
    role: Role
    name: str


def user_of(grant: object, default_name: str) -> User:
    """Anything but a role is an error, so that a truthy value cannot let someone in."""
    match grant:
        case "read" | "write":
            return User(grant, default_name)
        case (("read" | "write") as role, name):
            return User(role, str(name))
    raise ConfigError(
        f'auth must give "read", "write" or a pair of one and a name, got a {type(grant).__name__}'
    )


class Tokens:
    def __init__(self, grants: Mapping[str, Grant]) -> None:
        self._users: dict[bytes, User] = {}
        for token, grant in grants.items():
            if not isinstance(token, str) or not _TOKEN.fullmatch(token.strip()):
                raise ConfigError(
                    "a token must be 16 to 512 ASCII characters without spaces. "
                    "Make one with secrets.token_urlsafe(32)"
                )
            self._users[token.strip().encode()] = user_of(grant, "the token's holder")

    def user_of_token(self, token: str) -> User | None:
        given = token.strip().encode(errors="replace")
        return next((v for t, v in self._users.items() if hmac.compare_digest(t, given)), None)

    def user_of_header(self, authorization: str) -> User | None:
        scheme, _, token = authorization.strip().partition(" ")
        return self.user_of_token(token) if scheme.lower() == "bearer" else None

    def open_session(self, token: str) -> str:
        """Return a session that the token has signed. It needs no storage, and hides the token."""
        return _signed(token.strip().encode(), str(int(time.time()) + SESSION_SECONDS)).decode()

    def user_of_session(self, session: str) -> User | None:
        until, given = session.partition(".")[0], session.encode(errors="replace")
        for token, user in self._users.items():
            if hmac.compare_digest(_signed(token, until), given) and int(until) > time.time():
                return user
        return None


def _signed(token: bytes, until: str) -> bytes:
    text = until.encode(errors="replace")
    return text + b"." + hmac.digest(token, b"tarry session " + text, "sha256").hex().encode()

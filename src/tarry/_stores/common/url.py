"""Splitting the URL of a store or broker as people write it, and hiding its password."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from tarry._errors import ConfigError

Host = tuple[str, int | None]

_OPTIONS_START = re.compile(r"\?(?=[\w.-]+=|[^@]*$)")
_HOST = re.compile(r"(?:\[([^]]+)]|([^:\[\]\s]*))(?::([0-9]{0,5}))?")
_QUOTED = re.compile(r"""(?:psql\s+)?(["'])(.*)\1""", re.DOTALL)
# Up to the last "@", because people paste passwords without escaping them.
_LOGIN = re.compile(r"^((?:[^/@]*:/+)?[^:]*):(?!//).*@", re.DOTALL)
_SECRET_OPTION = re.compile(
    r"((?:password|passwd|pwd|secret|token|api_?key|key\.pem|\.config)\s*=\s*)[^&]*", re.IGNORECASE
)
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class URL:
    """The parts of `scheme+suffix://user:password@host:port,host:port/path?name=value`.

    Percent escapes are decoded. A `+` stays a `+`, because passwords contain it.
    """

    description: str  # the URL without its password, for messages
    scheme: str  # in lower case
    suffix: str  # in lower case, such as "psycopg" or "sentinel"
    user: str = field(repr=False)
    password: str | None = field(repr=False)  # None if the login has no ":"
    hosts: list[Host]  # never empty: a URL without a host has [("", None)]
    path: str  # without its first "/"
    pairs: list[tuple[str, str]] = field(repr=False)  # the options in order, with any repeats

    @property
    def options(self) -> dict[str, str]:
        """A new dict of the options. Of a repeated option it has the last value."""
        return dict(self.pairs)

    def error(self, reason: object) -> ConfigError:
        """The error to raise when this URL, or the server that it names, cannot be used."""
        return ConfigError(f"cannot use {self.description}: {reason}")

    def pop_switch(self, options: dict[str, str], name: str) -> bool | None:
        """Remove a true-or-false option from `options`. Return None if it is not there."""
        if name not in options:
            return None
        if (value := parse_switch(options.pop(name))) is None:
            raise self.error(f"{name} must be true or false")
        return value

    def number(self, options: Mapping[str, str], name: str, default: int, least: int = 1) -> int:
        """The value of an option that must be a whole number."""
        text = options.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
            raise self.error(f"{name} must be a whole number, {least} or more")
        return int(text)


def parse_url(text: str, known_options: Collection[str] = ()) -> URL:
    """Split a URL. Raise `ConfigError` if a host or port is malformed.

    `urlsplit` is no help: it knows one host, and cuts an unescaped password at "/", "?" or "#".
    With `known_options`, a "?" before an "@" belongs to the password unless one of them follows.
    """
    text = clean_url(text)
    scheme, suffix = scheme_of(text)
    rest, query = _split_options(text.partition("://")[2], known_options)
    login, _, location = rest.rpartition("@")
    user, colon, password = login.partition(":")
    servers, _, path = location.partition("/")
    if (hosts := parse_hosts(servers)) is None:
        # The password may stand where the port or the user should, so none of it is shown.
        shown = redact(text) if colon else f"{text.partition('://')[0]}://..."
        raise ConfigError(
            f"{shown} is malformed: write user:password@host:port, with a port up to 65535"
        )
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    return URL(
        description=redact(text),
        scheme=scheme,
        suffix=suffix,
        user=unquote(user),
        password=unquote(password) if colon else None,
        hosts=hosts,
        path=unquote(path),
        pairs=[(unquote(name), unquote(value)) for name, _, value in pairs],
    )


def _split_options(rest: str, known: Collection[str]) -> tuple[str, str]:
    for mark in _OPTIONS_START.finditer(rest):
        before, after = rest[: mark.start()], rest[mark.end() :]
        if "@" not in after:
            return before, after
        if known:
            names = (pair.partition("=")[0] for pair in after.partition("@")[0].split("&"))
            if any(name in known for name in names):
                return before, after
        elif re.search("[@/]", before) or parse_hosts(before):
            return before, after
    return rest, ""


def parse_hosts(text: str) -> list[Host] | None:
    """Split `host:port,host:port`. Return None if it is malformed."""
    hosts: list[Host] = []
    for server in text.split(","):
        match = _HOST.fullmatch(server.strip())
        if not match or int(match[3] or 0) > 65535:
            return None
        hosts.append((unquote(match[1] or match[2]), int(match[3]) if match[3] else None))
    return hosts


def parse_switch(text: str) -> bool | None:
    """The meaning of "true", "no", "1" and the like. Return None for any other text."""
    return _SWITCHES.get(text.lower())


def clean_url(text: str) -> str:
    """Remove what is often copied along with a URL: white space, quotes and `jdbc:`."""
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2].strip()
    return text.removeprefix("jdbc:")


def scheme_of(text: str) -> tuple[str, str]:
    """The scheme and what follows its "+", in lower case. Both are empty without a "://"."""
    start, separator, _ = clean_url(text).partition("://")
    scheme, _, suffix = (start.lower() if separator else "").partition("+")
    return scheme, suffix


def redact(text: str) -> str:
    """`text` with stars in place of any password, even if it is not a well-formed URL."""
    return _LOGIN.sub(r"\1:***@", _SECRET_OPTION.sub(r"\1***", text))

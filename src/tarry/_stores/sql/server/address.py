"""The parts of a server's URL, as people write it."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from tarry._errors import ConfigError
from tarry._stores.urls import redact

_QUERY = re.compile(r"\?(?=[\w.-]+=|$)")
_HOST = re.compile(r"(?:\[([^]]+)]|([^:\[\]\s]*))(?::(\d{0,5}))?")
_POOL_SIZE = 10


@dataclass
class Address:
    description: str
    user: str
    password: str = field(repr=False)
    hosts: list[tuple[str, int | None]]
    database: str
    options: dict[str, str] = field(repr=False)
    pool_size: int

    def unusable(self, reason: object) -> ConfigError:
        return ConfigError(f"cannot use {self.description}: {reason}")


def parse(url: str) -> Address:
    # Not urlsplit, which cuts an unescaped password at "/", "?" or "#".
    url = url.strip()
    rest, query = [*_QUERY.split(url.partition("://")[2], maxsplit=1), ""][:2]
    userinfo, _, location = rest.rpartition("@")
    user, _, password = userinfo.partition(":")
    servers, _, database = location.partition("/")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = {unquote(name): unquote(value) for name, _, value in pairs}

    hosts = []
    for server in servers.split(","):
        match = _HOST.fullmatch(server)
        if not match or int(match[3] or 0) > 65535:
            # Without an "@", what stands where the port should may well be the password.
            shown = redact(url) if "@" in url else url.partition("://")[0] + "://..."
            raise ConfigError(f"{shown} is malformed: write user:password@host:port/database")
        hosts.append((unquote(match[1] or match[2]), int(match[3]) if match[3] else None))
    size = options.pop("pool_size", str(_POOL_SIZE))
    if not size.isdecimal() or int(size) < 1:
        raise ConfigError(f"{redact(url)}: pool_size must be a whole number, 1 or more")
    user, password = options.pop("user", unquote(user)), options.pop("password", unquote(password))
    return Address(redact(url), user, password, hosts, unquote(database), options, int(size))

"""Reading a Redis URL. redis-py's own reader ignores a bad database and knows no host lists."""

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from tarry._errors import ConfigError
from tarry._stores.urls import redact

Node = tuple[str, int]

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = (
    "db", "username", "password", "sentinel_username", "sentinel_password", "max_connections",
    *_TLS_FILES, "ssl_password", "ssl_cert_reqs", "ssl_check_hostname",
)  # fmt: skip
_QUERY = re.compile(rf"\?(?:[^@]*&)?(?:{'|'.join(_OPTIONS)})=")
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Address:
    description: str
    topology: str  # "", "sentinel" or "cluster"
    nodes: list[Node]
    service: str
    db: int
    max_connections: int
    tls: dict[str, Any] | None = field(repr=False)
    login: dict[str, Any] = field(repr=False)
    sentinel_login: dict[str, Any] = field(repr=False)


class _Flaw(Exception):
    """What is wrong with a URL. It quotes no part of it, as any might be a misplaced password."""


def parse(url: str) -> Address:
    try:
        return _parse(url.strip())
    except _Flaw as flaw:
        shown = redact(re.sub(r"://[^:@]+@", "://***@", url.strip()))
        raise ConfigError(f"{shown} is not a valid Redis URL: {flaw}") from None


def _parse(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    scheme, _, topology = scheme.lower().partition("+")
    if topology not in ("", "sentinel", "cluster"):
        raise _Flaw(f"only +sentinel or +cluster can follow {scheme}")

    # People paste passwords unescaped, so the login runs to the last "@" before the options.
    query = _QUERY.search(rest)
    at = rest.rfind("@", 0, query.start() if query else len(rest))
    username, colon, password = rest[: max(at, 0)].partition(":")
    if username and not colon:
        raise _Flaw("write the login as :password@ or user:password@")
    location, _, pairs = rest[at + 1 :].partition("?")
    options = {k: unquote(v) for k, _, v in (p.partition("=") for p in pairs.split("&") if p)}
    if options.keys() - set(_OPTIONS):
        raise _Flaw(f"it has an unknown option; there are {', '.join(_OPTIONS)}")

    hosts, _, path = location.partition("/")
    service, db = "", path.strip("/")
    if topology == "sentinel":
        service, _, db = db.partition("/")
        if not service:
            raise _Flaw("name the service after the sentinels, as in host:26379/mymaster")
    nodes = [_node(host, 26379 if service else 6379) for host in hosts.split(",")]
    if len(nodes) > 1 and not topology:
        raise _Flaw(f"several hosts need {scheme}+sentinel:// or {scheme}+cluster://")
    return Address(
        description=redact(url),
        topology=topology,
        nodes=nodes,
        service=unquote(service),
        db=_number("the database", options.get("db", db) or "0", 0),
        max_connections=_number("max_connections", options.get("max_connections", "10"), 1),
        tls=_tls(options, scheme in ("rediss", "valkeys")),
        login={
            "username": unquote(username) or options.get("username"),
            "password": unquote(password) or options.get("password"),
        },
        sentinel_login={name: options.get(f"sentinel_{name}") for name in ("username", "password")},
    )


def _node(text: str, default_port: int) -> Node:
    try:
        parts = urlsplit(f"//{text.strip()}")
        host = parts.hostname or "localhost"
        return host.encode("idna").decode(), parts.port or default_port
    except ValueError:
        raise _Flaw("a host must be a name or address, then :port, up to 65535") from None


def _number(what: str, text: str, least: int) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) < least:
        raise _Flaw(f"{what} must be a number from {least} to 99999")
    return int(text)


def _tls(options: dict[str, str], secure: bool) -> dict[str, Any] | None:
    tls: dict[str, Any] = {name: text for name, text in options.items() if name.startswith("ssl_")}
    if not secure:
        if tls:
            raise _Flaw("ssl_ options need rediss:// or valkeys://")
        return None
    for name in _TLS_FILES:
        if name in tls and not os.path.isfile(tls[name]):
            raise _Flaw(f"the file given as {name} does not exist")
    tls["ssl_cert_reqs"] = tls.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if tls["ssl_cert_reqs"] not in ("none", "optional", "required"):
        raise _Flaw("ssl_cert_reqs must be required, optional or none")
    check = _SWITCHES.get(tls.get("ssl_check_hostname", "true").lower())
    if check is None:
        raise _Flaw("ssl_check_hostname must be true or false")
    return tls | {"ssl_check_hostname": check and tls["ssl_cert_reqs"] != "none"}

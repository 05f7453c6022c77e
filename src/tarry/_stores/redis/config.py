"""The settings in a Redis URL.

redis-py's own parser is not used. It ignores a bad database number and knows no lists of hosts.
"""

import os
import re
import ssl
from dataclasses import dataclass, field, replace
from typing import Any

from tarry._stores.common.url import URL, clean_url, parse_url, redact

Node = tuple[str, int]

MAX_PARTITIONS = 256

_SUFFIXES = ("", "sentinel", "cluster", "socket", "unix")
_OPTIONS = (
    "db", "virtual_host", "username", "password", "max_connections", "client_name",
    "master_name", "sentinel_username", "sentinel_password", "partitions",
)  # fmt: skip
# Other clients use these for timeouts, retries and decoding, which tarry handles by itself.
_IGNORED_OPTIONS = (
    "socket_timeout", "socket_connect_timeout", "socket_keepalive", "socket_read_size", "timeout",
    "retry_on_timeout", "retry_on_error", "health_check_interval", "protocol", "legacy_responses",
    "decode_responses", "encoding", "encoding_errors", "lib_name", "lib_version",
    "visibility_timeout", "new_join", "family", "abortConnect",
)  # fmt: skip
_TLS_PATHS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (
    *_TLS_PATHS, "ssl_ca_data", "ssl_password", "ssl_cert_reqs", "ssl_check_hostname",
    "ssl_min_version", "ssl_ciphers",
)  # fmt: skip
_KNOWN_OPTIONS = {*_OPTIONS, *_IGNORED_OPTIONS, *_TLS_OPTIONS, "ssl", "tls"}
_CERT_REQS = {"0": "none", "1": "optional", "2": "required"}
_TLS_VERSIONS = {
    spelling: version
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3)
    for spelling in (str(version.value), version.name, version.name.replace("_", "."))
}
# Azure writes host:6380,password=...,ssl=True,abortConnect=False
_CONNECTION_STRING = re.compile(r"(?:(\w+)://)?([\w.-]+(?::[0-9]+)?),(\w+=[^@]*)")


@dataclass(frozen=True)
class RedisConfig:
    description: str  # the URL without its password
    topology: str  # "", "sentinel" or "cluster"
    nodes: list[Node]
    socket_path: str  # used instead of `nodes` if it is not empty
    service: str  # the sentinels' name for the primary; empty if the URL gives none
    db: int
    max_connections: int | None
    client_name: str | None
    partitions: int  # 0 if the namespace lives in one slot
    # These three are keyword arguments for redis-py.
    tls: dict[str, Any] | None = field(repr=False)
    login: dict[str, Any] = field(repr=False)
    sentinel_login: dict[str, Any] = field(repr=False)


def parse_config(text: str) -> RedisConfig:
    """Raises `ConfigError` if the URL cannot work."""
    url = _split(clean_url(text))
    options = url.options
    if url.suffix not in _SUFFIXES:
        raise url.error(f"only +sentinel, +cluster or +socket can follow {url.scheme}")
    tls = _pop_tls(url, options)
    if unknown := sorted(options.keys() - _KNOWN_OPTIONS):
        raise url.error(
            f"unknown option {unknown[0]!r}. The options are {', '.join(_OPTIONS + _TLS_OPTIONS)}"
        )

    topology = url.suffix if url.suffix in ("sentinel", "cluster") else ""
    nodes: list[Node] = []
    socket_path, service, db = "", options.get("master_name", ""), url.path.strip("/")
    if url.scheme == "unix" or url.suffix in ("socket", "unix"):
        socket_path, db = f"/{url.path}", ""
        if url.hosts not in ([("", None)], [("localhost", None)]) or not url.path or topology:
            raise url.error("write a socket's full path, as in unix:///run/redis/redis.sock")
        if tls is not None:
            raise url.error("TLS cannot be used on a Unix socket")
    else:
        if url.scheme == "sentinel":
            topology = "sentinel"
        # Celery's sentinel:// has only a database in its path.
        if topology == "sentinel" and not (db.isdigit() and (service or url.scheme == "sentinel")):
            name, _, db = db.partition("/")
            service = service or name
        if url.suffix == "sentinel" and not service:
            raise url.error("name the service after the sentinels, as in host:26379/mymaster")
        nodes = _nodes(url, 26379 if topology == "sentinel" else 6379)
    if len(nodes) > 1 and not topology:
        raise url.error(f"several hosts need {url.scheme}+sentinel:// or {url.scheme}+cluster://")
    if "master_name" in options and topology != "sentinel":
        raise url.error("master_name needs sentinel:// or redis+sentinel://")
    if not re.fullmatch(r"[!-~]*", options.get("client_name", "")):
        raise url.error("client_name must be ASCII, without spaces")

    partitions = options.get("partitions", "0")
    if "partitions" in options and topology != "cluster":
        raise url.error(f"partitions needs {url.scheme}+cluster://")
    if "partitions" in options and partitions not in map(str, range(1, MAX_PARTITIONS + 1)):
        raise url.error(f"partitions must be a number from 1 to {MAX_PARTITIONS}")

    db = options.get("db") or options.get("virtual_host", "").strip("/") or db or "0"
    if not re.fullmatch(r"[0-9]{1,5}", db):
        raise url.error("the database must be a number from 0 to 99999")
    return RedisConfig(
        description=url.description,
        topology=topology,
        nodes=nodes,
        socket_path=socket_path,
        service=service,
        db=int(db),
        max_connections=url.number(options, "max_connections", 0)
        if "max_connections" in options
        else None,
        client_name=options.get("client_name"),
        partitions=int(partitions),
        tls=tls,
        login={
            "username": url.user or options.get("username"),
            "password": url.password or options.get("password"),
        },
        sentinel_login={name: options.get(f"sentinel_{name}") for name in ("username", "password")},
    )


def _split(text: str) -> URL:
    """Split a URL, Celery's list of sentinel URLs, or Azure's connection string."""
    if match := _CONNECTION_STRING.fullmatch(text):
        url = parse_url(f"{match[1] or 'redis'}://{match[2]}")
        pairs = (pair.partition("=") for pair in match[3].split(",") if pair)
        return replace(url, pairs=[(name.strip(), value) for name, _, value in pairs])

    parts = re.split(
        r";\s*(?=sentinel://)", text.removesuffix(";") if "sentinel://" in text else text
    )
    url, *others = (parse_url(part, _KNOWN_OPTIONS) for part in parts)
    if url.user and url.password is None:
        # What stands in the user's place is probably the password.
        hidden = replace(url, description=redact(re.sub(r"://.*@", "://***@", text)))
        raise hidden.error("write the login as :password@ or user:password@")
    for other in others:
        clashes = (
            url.password and other.password and url.password != other.password,
            url.path.strip("/") and other.path.strip("/") not in ("", url.path.strip("/")),
            any(url.options.get(name, value) != value for name, value in other.pairs),
        )
        if url.scheme != "sentinel" or any(clashes):
            raise url.error("the URLs in a list must be sentinel:// URLs that differ only in host")
        url = replace(
            url, user=url.user or other.user, password=url.password or other.password,
            hosts=url.hosts + other.hosts, path=url.path.strip("/") or other.path,
            pairs=url.pairs + other.pairs,
        )  # fmt: skip
    return url


def _nodes(url: URL, default_port: int) -> list[Node]:
    try:
        return [
            ((host.lower() or "localhost").encode("idna").decode(), port or default_port)
            for host, port in url.hosts
        ]
    except UnicodeError:
        raise url.error("a host must be a name or an IP address") from None


def _pop_tls(url: URL, options: dict[str, str]) -> dict[str, Any] | None:
    """Remove the TLS options from `options`. Each one is applied or refused, never ignored."""
    wishes = {url.pop_switch(options, name) for name in ("ssl", "tls")} - {None}
    if url.scheme in ("rediss", "valkeys"):
        wishes.add(True)
    if len(wishes) > 1:
        raise url.error("it turns TLS both on and off")
    tls: dict[str, Any] = {name: options.pop(name) for name in _TLS_OPTIONS if name in options}
    for name in options:
        if re.search("ssl|tls|cert", name, re.IGNORECASE):
            raise url.error(
                f"the TLS option {name!r} is not supported. These are: {', '.join(_TLS_OPTIONS)}"
            )
    if True not in wishes:
        if tls:
            raise url.error("ssl_ options need TLS: write rediss://, or add ssl=true")
        return None

    for name in _TLS_PATHS:
        exists = os.path.isdir if name == "ssl_ca_path" else os.path.isfile
        if name in tls and not exists(tls[name]):
            raise url.error(f"the path given as {name} does not exist")
    if "ssl_keyfile" in tls and "ssl_certfile" not in tls:
        raise url.error("ssl_keyfile needs ssl_certfile")
    # People write none, CERT_NONE, ssl.CERT_NONE, VerifyMode.CERT_NONE or 0.
    reqs = tls.get("ssl_cert_reqs", "required").lower().rpartition("cert_")[2]
    tls["ssl_cert_reqs"] = reqs = _CERT_REQS.get(reqs, reqs)
    if reqs not in _CERT_REQS.values():
        raise url.error("ssl_cert_reqs must be required, optional or none")
    check_hostname = url.pop_switch(tls, "ssl_check_hostname")
    tls["ssl_check_hostname"] = check_hostname is not False and reqs != "none"
    if "ssl_min_version" in tls:
        tls["ssl_min_version"] = _TLS_VERSIONS.get(tls["ssl_min_version"].rpartition("Version.")[2])
        if tls["ssl_min_version"] is None:
            raise url.error("ssl_min_version must be TLSv1.2 or TLSv1.3")
    return tls

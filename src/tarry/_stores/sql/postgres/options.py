"""From a URL to libpq's parameters.

An application often shares its URL with tarry, so the URL may have options of another client.
Those that only tune that client are dropped. Those about TLS or the schema are translated.
Any other unknown option is refused, so an option about TLS is never ignored.
"""

import math
import os
import re
from dataclasses import dataclass, field

import psycopg
from psycopg.conninfo import make_conninfo

from tarry._stores.common.url import URL, parse_hosts, parse_switch
from tarry._stores.sql.server.options import CLIENT_OPTIONS, plain_name

_DROPPED = CLIENT_OPTIONS | {
    # SQLAlchemy, asyncpg and psycopg
    "preparedstatementcachesize", "preparethreshold", "asyncfallback", "commandtimeout",
    # Prisma, Supabase and node-postgres
    "pgbouncer", "supa", "workaround", "poolmode", "uselibpqcompat", "statementtimeout",
    # Rails, Django and JDBC
    "minmessages", "serversidebinding", "disableserversidecursors", "logintimeout", "stringtype",
    "rewritebatchedinserts", "targetservertype", "preferquerymode", "defaultrowfetchsize",
}  # fmt: skip
_RENAMED = {
    "applicationname": "application_name",
    "channelbinding": "channel_binding",
    "connecttimeout": "connect_timeout",
    "database": "dbname",
    "username": "user",
    "currentschema": "search_path",
    "schemasearchpath": "search_path",
    "searchpath": "search_path",
    "tls": "ssl",
    **{name: name for name in ("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword")},
}
_TLS_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")  # weakest first
_TLS_MODE_NAMES = {
    "disabled": "disable", "preferred": "prefer", "required": "require", "no-verify": "require",
    "verify-identity": "verify-full",
}  # fmt: skip
_COMMIT_MODES = ("on", "off", "local", "remote_write", "remote_apply")


@dataclass(frozen=True)
class PostgresOptions:
    conninfo: str = field(repr=False)
    search_path: str | None
    synchronous_commit: str | None


def read_options(url: URL, timeout: float) -> PostgresOptions:
    """Translate a URL. Raises `ConfigError` for an option that cannot be applied."""
    options = {
        _RENAMED.get(plain_name(name), name): value
        for name, value in url.pairs
        if plain_name(name) not in _DROPPED
    }
    place = _pop_place(url, options)
    _translate_tls(url, options)
    if "options" in options:
        options["options"] = _restore_spaces(options["options"])
    search_path = options.pop("search_path", None)
    if schema := options.pop("schema", None):
        search_path = '"' + schema.replace('"', '""') + '"'

    hosts = place["host"].count(",") + 1
    defaults = {
        "connect_timeout": str(math.ceil(timeout / hosts)),
        "fallback_application_name": "tarry",
        "keepalives_idle": "30",
    }
    if hosts > 1:
        defaults["target_session_attrs"] = "read-write"
    commit_mode = _pop_commit_mode(url, options)
    given = {"user": url.user, "password": url.password, **place}
    parameters = defaults | {name: value for name, value in given.items() if value} | options
    try:
        conninfo = make_conninfo("", **parameters | {"client_encoding": "UTF8"})
    except psycopg.ProgrammingError as error:
        raise url.error(str(error).strip()) from None
    return PostgresOptions(conninfo, search_path, commit_mode)


def _pop_place(url: URL, options: dict[str, str]) -> dict[str, str]:
    """The hosts, ports and database. An option overrides the same part of the URL."""
    hosts, database = url.hosts, url.path.rstrip("/")
    ports = [port for _, port in hosts]
    if database.startswith("/") and not hosts[0][0]:  # django-environ: postgres:////folder/name
        folder, _, database = database.rpartition("/")
        hosts = [(folder, None)]
    if socket := options.pop("unix_sock", None):  # pg8000 names the socket's file
        if not (match := re.fullmatch(r"(.*)/\.s\.PGSQL\.([0-9]+)", socket)):
            raise url.error("unix_sock must end with /.s.PGSQL. and the port")
        hosts, ports = [(match[1], None)], [int(match[2])]
    if options.pop("host", None):
        hosts = []
        for text in (value for name, value in url.pairs if name == "host"):  # SQLAlchemy repeats it
            # A socket's folder or an IPv6 address may have colons that start no port.
            hosts += (not text.startswith("/") and parse_hosts(text)) or [(text, None)]
        if any(port for _, port in hosts):
            ports = [port or ports[0] for _, port in hosts]
    return {
        "host": ",".join(host for host, _ in hosts),
        "port": ",".join(str(port or "") for port in ports),
        "dbname": database,
    }


def _translate_tls(url: URL, options: dict[str, str]) -> None:
    """Rewrite other clients' TLS options as libpq's. Of two modes, the stricter one holds."""
    modes = [_tls_mode(url, name, options.pop(name)) for name in {"ssl", "sslmode"} & set(options)]
    if (accept := options.pop("sslaccept", None)) is not None:
        # For Prisma, sslcert is the certificate to trust, not the client's own.
        trusted = None if "sslkey" in options else options.pop("sslcert", None)
        if accept == "strict":
            modes.append("verify-full")
            options.setdefault("sslrootcert", trusted or "system")
        elif accept != "accept_invalid_certs":
            raise url.error("sslaccept must be strict or accept_invalid_certs")
    if "sslidentity" in options:
        raise url.error("sslidentity is a PKCS#12 file: give PEM files as sslcert and sslkey")
    if options.get("sslfactory") == "org.postgresql.ssl.NonValidatingFactory":
        del options["sslfactory"]
    if mode := max(filter(None, modes), key=_TLS_MODES.index, default=None):
        options["sslmode"] = mode
    for name in ("sslrootcert", "sslcert", "sslkey", "sslcrl") if mode != "disable" else ():
        # libpq goes on without a file that is missing. A key may also be named as "engine:key".
        path = options.get(name, "")
        if path not in ("", "system") and ":" not in path and not os.path.exists(path):
            raise url.error(f"the file given as {name} does not exist")


def _tls_mode(url: URL, name: str, text: str) -> str | None:
    if name == "ssl" and (switch := parse_switch(text or "true")) is not None:
        return "require" if switch else "disable"
    mode = text.lower().replace("_", "-")
    mode = _TLS_MODE_NAMES.get(mode, mode)
    if mode and mode not in _TLS_MODES:
        raise url.error(f"{name} must be one of {', '.join(_TLS_MODES)}")
    return mode or None


def _restore_spaces(server_options: str) -> str:
    """SQLAlchemy and JDBC write a space as "+". libpq does not, so other "+" signs stay."""
    if " " not in server_options and re.search(r"(^-c\+|\+-)", server_options):
        return server_options.replace("+", " ")
    return server_options


def _pop_commit_mode(url: URL, options: dict[str, str]) -> str | None:
    """The `synchronous_commit` that the URL asks for, directly or among the server's options."""
    mode = options.pop("synchronous_commit", None)
    if mode is None:
        match = re.search(r"synchronous[_-]commit=(\w+)", options.get("options", ""))
        return match[1] if match else None
    if mode.lower() not in _COMMIT_MODES:
        raise url.error(f"synchronous_commit must be one of {', '.join(_COMMIT_MODES)}")
    return mode

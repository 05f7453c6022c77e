"""The store URL of one of Django's databases."""

import os
from typing import Any
from urllib.parse import quote, urlencode

from tarry._errors import ConfigError

# PostgreSQL options that Django and psycopg take for themselves. libpq gets the rest.
_NOT_LIBPQ = (
    "assume_role", "context", "cursor_factory", "isolation_level", "pool", "prepare_threshold",
    "row_factory", "server_side_binding",
)  # fmt: skip
_MYSQL_PLACE = {
    "database": "NAME", "db": "NAME", "user": "USER", "password": "PASSWORD", "passwd": "PASSWORD",
    "host": "HOST", "port": "PORT",
}  # fmt: skip
_MYSQL_TLS = {"verify_mode": "ssl_verify_cert", "ssl_mode": "ssl_mode", "sslmode": "ssl_mode"}


def url_of(connection: Any) -> str:
    entry, vendor = connection.settings_dict, connection.vendor
    if vendor == "postgresql":
        options = _postgres_options(entry["OPTIONS"])
        if "," in str(entry["PORT"]):  # one port for each of several hosts
            options["port"], entry = entry["PORT"], entry | {"PORT": ""}
        return _server_url("postgresql", entry, options)
    if vendor == "mysql":
        if any(option.startswith("read_default") for option in entry["OPTIONS"]):
            raise _unusable(connection, "reads an option file")
        return _mysql_url(entry)
    if vendor != "sqlite":
        raise _unusable(connection, "is not SQLite, PostgreSQL or MySQL")
    if connection.is_in_memory_db():
        return "memory://"
    name = os.fspath(entry["NAME"])
    if name.startswith("file:") or "?" in name:
        raise _unusable(connection, "is named by a URI")
    return f"sqlite:///{name}"


def _unusable(connection: Any, why: str) -> ConfigError:
    return ConfigError(
        f'the database {connection.alias!r} {why}, so give the store as TARRY = {{"URL": ...}}'
    )


def _postgres_options(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if name not in _NOT_LIBPQ}
    if role := given.get("assume_role"):  # or the tables would not belong to Django's role
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        options["options"] = f"{options.get('options', '')} -c role={escaped}".strip()
    return options


def _mysql_url(entry: dict[str, Any]) -> str:
    given = entry["OPTIONS"]
    entry = entry | {key: given[name] for name, key in _MYSQL_PLACE.items() if name in given}
    kept = ("ssl", "tls", "unix_socket")
    options = {name: value for name, value in given.items() if name.startswith(kept)}
    if isinstance(tls := options.pop("ssl", None), dict):
        # Every key is passed on, so that the store refuses one that it cannot apply.
        options |= {_MYSQL_TLS.get(key, f"ssl_{key}"): value for key, value in tls.items()}
        tls = True
    options["ssl"] = tls
    if entry["HOST"].startswith("/"):
        options["unix_socket"], entry["HOST"] = entry["HOST"], ""
    return _server_url("mysql", entry, options)


def _server_url(scheme: str, entry: dict[str, Any], options: dict[str, Any]) -> str:
    user, password, host, port, name = (
        quote(str(entry[key] or ""), safe="")
        for key in ("USER", "PASSWORD", "HOST", "PORT", "NAME")
    )
    given = {name: value for name, value in options.items() if value is not None}
    query = f"?{urlencode(given, quote_via=quote)}" if given else ""
    login, place = user + (password and f":{password}"), host + (port and f":{port}")
    return f"{scheme}://{login and f'{login}@'}{place}/{name}{query}"

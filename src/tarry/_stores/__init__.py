"""Stores, chosen by URL. Drivers are imported only when their store is opened."""

import importlib
import re
from typing import NamedTuple

from tarry._errors import ConfigError
from tarry._stores.common.url import clean_url, redact, scheme_of
from tarry._stores.contract import Store


class _Kind(NamedTuple):
    module: str
    name: str
    extra: str = ""


_POSTGRES = _Kind("sql.postgres", "PostgresStore", "postgres")
_MYSQL = _Kind("sql.mysql", "MySQLStore", "mysql")
_REDIS = _Kind("redis", "open_redis", "redis")
_KINDS = {
    "sqlite": _Kind("sql.sqlite", "SQLiteStore"),
    "memory": _Kind("sql.sqlite", "MemoryStore"),
    **dict.fromkeys(("postgresql", "postgres", "postgis", "pgsql", "psql"), _POSTGRES),
    **dict.fromkeys(("timescale", "timescalegis"), _POSTGRES),
    **dict.fromkeys(("mysql", "mariadb", "mysql2", "trilogy"), _MYSQL),
    **dict.fromkeys(("mysqlgis", "mysql-connector"), _MYSQL),
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys", "unix", "sentinel"), _REDIS),
}
_AZURE_REDIS = re.compile(r"[\w.-]+(:\d+)?,\w+=")  # host:port,password=KEY,ssl=True


def _kind(url: str) -> _Kind:
    kind = _REDIS if _AZURE_REDIS.match(clean_url(url)) else _KINDS.get(scheme_of(url)[0])
    if kind is None:
        raise ConfigError(
            f"{redact(url)!r} is not a store URL. It must start with sqlite:///, postgresql://, "
            "mysql://, mariadb://, redis://, rediss://, valkey:// or memory://"
        )
    return kind


def check_address(url: str, namespace: str) -> None:
    _kind(url)
    # It becomes part of table names, which some servers compare without case.
    if not re.fullmatch(r"[a-z0-9_-]{1,32}", namespace):
        raise ConfigError(
            f"namespace must be 1 to 32 lower-case letters, digits, '_' or '-', got {namespace!r}"
        )


def open_store(
    url: str, *, namespace: str = "default", timeout: float = 10.0, migrate: bool = True
) -> Store:
    """Make the store for a URL. It connects when it is first used."""
    check_address(url, namespace)
    kind = _kind(url)
    try:
        module = importlib.import_module(f"{__name__}.{kind.module}")
    except ImportError as error:
        raise ConfigError(
            f"{redact(url)} needs the driver {error.name or error}: "
            f"install tarry with the extra [{kind.extra}]"
        ) from None
    store: Store = getattr(module, kind.name)(
        clean_url(url), namespace=namespace, timeout=timeout, migrate=migrate
    )
    return store

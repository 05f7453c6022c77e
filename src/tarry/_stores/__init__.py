"""Stores, chosen by URL. Drivers are imported only when their store is opened."""

import importlib
import re
from typing import NamedTuple

from tarry._errors import ConfigError
from tarry._stores.contract import Store
from tarry._stores.urls import redact


class _Kind(NamedTuple):
    module: str
    name: str
    extra: str = ""


_POSTGRES = _Kind("sql.postgres", "PostgresStore", "postgres")
_MYSQL = _Kind("sql.mysql", "MySQLStore", "mysql")
_REDIS = _Kind("redis", "RedisStore", "redis")
_KINDS = {
    "sqlite": _Kind("sql.sqlite", "SQLiteStore"),
    "memory": _Kind("sql.sqlite", "MemoryStore"),
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "mysql": _MYSQL,
    "mariadb": _MYSQL,
    "redis": _REDIS,
    "rediss": _REDIS,
    "valkey": _REDIS,
    "valkeys": _REDIS,
}


def _kind(url: str) -> _Kind:
    scheme, separator, _ = url.partition("://")
    kind = _KINDS.get(scheme.lower().partition("+")[0]) if separator else None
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
        url, namespace=namespace, timeout=timeout, migrate=migrate
    )
    return store

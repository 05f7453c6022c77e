"""Settings, all read from the environment. The README lists them."""

import os
from collections.abc import Mapping

import tarry


def urls(environ: Mapping[str, str], default: str) -> tuple[str, str]:
    """tarry's store, and the hospital's database: the same one, unless the store is Redis."""
    store = environ.get("TARRY_URL") or default
    in_redis = store.startswith(("redis", "valkey"))
    return store, environ.get("HOSPITAL_DATABASE_URL") or (default if in_redis else store)


ZONE = "Asia/Bangkok"
STORE_URL, DATABASE_URL = urls(os.environ, "sqlite:///hospital.db")
ONE_DATABASE = DATABASE_URL == STORE_URL
ENCRYPTION_KEYS = os.environ.get("HOSPITAL_ENCRYPTION_KEYS", "").split()
RATES_CRON = os.environ.get("HOSPITAL_RATES_CRON", "1 * * * * *")  # six fields: seconds first


def required(name: str) -> str:
    """Another system's address or secret. None has a default, so nothing is sent by accident."""
    if not (value := os.environ.get(name)):
        raise tarry.ConfigError(f"set ${name}, or use `make serve`, which starts a stand-in")
    return value

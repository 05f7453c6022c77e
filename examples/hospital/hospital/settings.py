"""Settings, all read from the environment. The README lists them."""

import os

import tarry

_DEFAULT = "sqlite:///hospital.db"

ZONE = "Asia/Bangkok"
STORE_URL = os.environ.get("TARRY_URL") or _DEFAULT
_IN_REDIS = STORE_URL.startswith(("redis", "valkey"))
DATABASE_URL = os.environ.get("HOSPITAL_DATABASE_URL") or (_DEFAULT if _IN_REDIS else STORE_URL)
ONE_DATABASE = DATABASE_URL == STORE_URL
ENCRYPTION_KEYS = os.environ.get("HOSPITAL_ENCRYPTION_KEYS", "").split()


def required(name: str) -> str:
    """Another system's address or secret. None has a default, so nothing is sent by accident."""
    if not (value := os.environ.get(name)):
        raise tarry.ConfigError(f"set ${name}, or use `make serve`, which starts a stand-in")
    return value

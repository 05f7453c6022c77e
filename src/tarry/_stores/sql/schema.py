"""Migrations: the numbered files in migrations/<dialect>/, applied in order.

File 1 is the base schema. Each later file is an addition, which older releases can ignore.
The first release refuses a store if the highest row in {schema} is above 1. So addition number n
is recorded as the row -n, and the highest row is always the version of the base schema.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

from tarry._errors import ConfigError

BASE = 1
CREATE_VERSIONS = "CREATE TABLE IF NOT EXISTS {schema} (version INTEGER PRIMARY KEY)"


class SchemaVersion(NamedTuple):
    base: int
    latest: int  # the number of the last file that was applied, which we may not know


@cache
def migrations(dialect: str) -> list[list[str]]:
    """The statements of each file, in order."""
    folder = files(__package__) / "migrations" / dialect
    scripts = sorted((f for f in folder.iterdir() if f.name.endswith(".sql")), key=lambda f: f.name)
    return [
        [part.strip() for part in script.read_text("utf-8").split(";\n") if part.strip()]
        for script in scripts
    ]


def upgrade(dialect: str, version: SchemaVersion, store: str) -> list[str]:
    """The statements that bring a schema from `version` up to date."""
    if version.base > BASE:
        raise ConfigError(
            f"{store} has schema version {version.base}, but this tarry knows only up to "
            f"{BASE}. Upgrade tarry"
        )
    statements = [] if version.base else [CREATE_VERSIONS]
    for number, script in enumerate(migrations(dialect)[version.latest :], version.latest + 1):
        row = number if number == BASE else -number
        statements += [*script, f"INSERT INTO {{schema}} (version) VALUES ({row})"]
    return statements

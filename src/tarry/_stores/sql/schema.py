"""Versioned migrations: the numbered files in migrations/<dialect>/, applied in order."""

from functools import cache
from importlib.resources import files

from tarry._errors import ConfigError

CREATE_VERSIONS = "CREATE TABLE IF NOT EXISTS {schema} (version INTEGER PRIMARY KEY)"


@cache
def migrations(dialect: str) -> list[list[str]]:
    """The statements of each version, the first version first."""
    folder = files(__package__) / "migrations" / dialect
    scripts = sorted((f for f in folder.iterdir() if f.name.endswith(".sql")), key=lambda f: f.name)
    return [
        [part.strip() for part in script.read_text("utf-8").split(";\n") if part.strip()]
        for script in scripts
    ]


def upgrade(dialect: str, version: int, store: str) -> list[str]:
    """The statements that bring a schema from `version` up to date."""
    known = migrations(dialect)
    if version > len(known):
        raise ConfigError(
            f"{store} has schema version {version}, but this tarry knows only up to "
            f"{len(known)}. Upgrade tarry"
        )
    statements = []
    if version == 0:
        statements.append(CREATE_VERSIONS)
    for number, script in enumerate(known[version:], version + 1):
        statements += [*script, f"INSERT INTO {{schema}} (version) VALUES ({number})"]
    return statements

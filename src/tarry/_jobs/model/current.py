"""The run that the calling code is part of. `tarry._jobs.api.run` gives it its type."""

from contextvars import ContextVar
from typing import Any

CURRENT_RUN: ContextVar[Any] = ContextVar("tarry.run")


def current_job() -> str | None:
    run = CURRENT_RUN.get(None)
    return None if run is None else str(run.id)

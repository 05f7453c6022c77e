"""The error for a missing dependency of the extra [web]."""

from collections.abc import Iterator
from contextlib import contextmanager

from tarry._errors import ConfigError


@contextmanager
def needs_extra(what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{what} needs the module {error.name}: install tarry with the extra [web]"
        ) from None

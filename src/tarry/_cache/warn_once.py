"""Warnings that would repeat on every load."""

import logging
from collections.abc import Hashable

from tarry._core.checks import printable

log = logging.getLogger("tarry")

_MOST = 1000  # keys made of users' input must not grow the set for ever
_warned: set[Hashable] = set()


def warn_once(subject: Hashable, message: str) -> None:
    if subject not in _warned and len(_warned) < _MOST:
        _warned.add(subject)
        log.warning("%s", printable(message))

"""Testing code that uses tarry, with no worker and no waiting."""

from tarry.testing._assertions import assert_enqueued, assert_not_enqueued, enqueued
from tarry.testing._isolation import Clock, isolated
from tarry.testing._running import drain, inline

__all__ = [
    "Clock",
    "assert_enqueued",
    "assert_not_enqueued",
    "drain",
    "enqueued",
    "inline",
    "isolated",
]

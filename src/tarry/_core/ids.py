"""UUIDv7 ids, made by the client so that a write whose reply was lost can be repeated."""

import os
import re
import threading
from bisect import bisect_left
from collections.abc import Callable
from time import time_ns

from tarry._forking import reset_after_fork

_is_version_7 = re.compile("[0-9a-f]{8}-[0-9a-f]{4}-7").match


class _IdGenerator:
    """Within one millisecond, ids count up from a random number. So they sort by creation."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._ms, self._prefix, self._next = 0, "", 0

    def reserve(self, count: int = 1, accept: Callable[[str], bool] | None = None) -> str:
        """Return the first of `count` ids. `accept` may look at the first 24 characters."""
        with self._lock:
            ms = time_ns() // 1_000_000
            if accept and not accept(self._prefix):
                ms = max(ms, self._ms + 1)
            while ms > self._ms or (accept and not accept(self._prefix)):
                ms = max(ms, self._ms)
                noise = int.from_bytes(os.urandom(10))
                self._ms, self._next = ms, noise >> 33
                self._prefix = (
                    f"{ms >> 16:08x}-{ms & 0xFFFF:04x}-7{noise & 0xFFF:03x}-"
                    f"{0x8000 | noise >> 12 & 0x3FFF:04x}-"
                )
            self._next += count
            return f"{self._prefix}{self._next - count:012x}"


new_id = _IdGenerator().reserve


def series(first: str, count: int, start: int = 0) -> list[str]:
    """The ids that `new_id(count)` reserved when it returned `first`, offset by `start`."""
    prefix, start = first[:24], int(first[24:], 16) + start
    return [f"{prefix}{number:012x}" for number in range(start, start + count)]


def time_of(given: str) -> float | None:
    """When an id was made, on its maker's clock. None for a UUID of another version."""
    return int(given[:8] + given[9:13], 16) / 1000 if _is_version_7(given) else None


def lowest_at(timestamp: float) -> str:
    """An id that is below those made from this time on, and above all earlier ones."""
    ms = max(int(timestamp * 1000), 0)
    return f"{ms >> 16:08x}-{ms & 0xFFFF:04x}-7000-0000-000000000000"


def highest(first: str, count: int, limit: int, before: str | None) -> list[str]:
    """The highest ids below `before` in `series(first, count)`, the highest first."""
    if before is not None:
        count = bisect_left(range(count), before, key=lambda place: series(first, 1, place)[0])
    return series(first, min(limit, count), max(count - limit, 0))[::-1]

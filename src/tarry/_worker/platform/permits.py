"""Deciding whether a job that was sent ahead starts in its child, or is taken back.

The supervisor writes one permit for each job to a pipe. The child reads a job's permit just before
it starts the job. The supervisor takes jobs back by reading the permits that are left. The kernel
gives each permit to only one of them, and the child need not answer: it may be stuck, or dead.

A permit is the position of its job among all that were sent to this child.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable

_SIZE, _WRAP = 4, 1 << 32
MOST_PERMITS = 1000  # so many fit in the smallest pipe, so a write never waits


class PermitIssuer(ABC):
    """The supervisor's side. Each system has its own kind of pipe."""

    _issued = 0

    def issue(self, count: int) -> None:
        """Call it before the jobs are sent."""
        numbers = [number % _WRAP for number in range(self._issued, self._issued + count)]
        self._issued += count
        self._write(struct.pack(f"!{count}I", *numbers))

    def revoke(self) -> int:
        """Return how many of the last jobs will now never start."""
        return len(self._read(MOST_PERMITS * _SIZE)) // _SIZE

    @abstractmethod
    def _read(self, most: int) -> bytes:
        """Never waits."""

    @abstractmethod
    def _write(self, data: bytes) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class PermitTaker:
    """The child's side. `read` takes up to so many bytes from the pipe, and never waits."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._position = 0
        self._held = b""  # the permit of a later job, read in place of one that was revoked

    def take(self) -> bool:
        """Return whether the next job may start. Call it once for each job, in their order."""
        wanted = (self._position % _WRAP).to_bytes(_SIZE)
        self._position += 1
        permit = self._held or self._read(_SIZE)
        self._held = b"" if permit == wanted else permit
        return permit == wanted

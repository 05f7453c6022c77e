"""Deciding whether a job that was sent ahead starts in its child, or is taken back.

The supervisor writes one permit for each job to a pipe. The child reads a job's permit just before
it starts the job. The supervisor takes jobs back by reading the permits that are left. The kernel
gives each permit to only one of them, and the child need not answer: it may be stuck, or dead.

A permit is the position of its job among all that were sent to this child.
"""

import os
import struct

_SIZE, _WRAP = 4, 1 << 32
MOST_PERMITS = 1000  # so many fit in the smallest pipe, so a write never waits


def _read(fd: int, count: int) -> bytes:
    try:
        return os.read(fd, count * _SIZE)
    except BlockingIOError:
        return b""


class PermitIssuer:
    """The supervisor's side."""

    def __init__(self) -> None:
        self.fd, self._write_end = os.pipe()
        os.set_blocking(self.fd, False)
        self._issued = 0

    def issue(self, count: int) -> None:
        """Call it before the jobs are sent."""
        numbers = [number % _WRAP for number in range(self._issued, self._issued + count)]
        self._issued += count
        os.write(self._write_end, struct.pack(f"!{count}I", *numbers))

    def revoke(self) -> int:
        """Return how many of the last jobs will now never start."""
        return len(_read(self.fd, MOST_PERMITS)) // _SIZE

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._write_end)


class PermitTaker:
    """The child's side."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        self._position = 0
        self._held = b""  # the permit of a later job, read in place of one that was revoked

    def take(self) -> bool:
        """Return whether the next job may start. Call it once for each job, in their order."""
        wanted = (self._position % _WRAP).to_bytes(_SIZE)
        self._position += 1
        permit = self._held or _read(self._fd, 1)
        self._held = b"" if permit == wanted else permit
        return permit == wanted

"""A connection that the store owns, and the ways in which it can fail."""

import os
import select
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import monotonic

from tarry._stores.sql.statements import Rows, Statement

# The server ends a transaction whose client has been silent this long, which frees its locks.
ABANDONED_AFTER = 5


class Conflict(Exception):
    """The transaction conflicted with another and was not committed. It can be run again."""


class ConnectionLost(Exception):
    """The connection is gone. The statements that were last sent may or may not have run."""


class NoAnswer(ConnectionLost):
    """The server did not answer by the deadline."""


class SQLConnection(ABC):
    def __init__(self) -> None:
        self.in_transaction = False
        self._pid = os.getpid()

    @abstractmethod
    def exchange(
        self, batch: Sequence[Statement], deadline: float, begin: bool = False, commit: bool = False
    ) -> list[Rows]:
        """Send statements together and return the rows of each. None runs after one that fails."""

    @abstractmethod
    def rollback(self, deadline: float) -> None: ...

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    def close(self) -> None:
        if os.getpid() == self._pid:  # in a forked child, this would end the parent's session
            self._disconnect()

    def closed_by_server(self) -> bool:
        """Whether the server has closed the connection. It sends nothing else between requests."""
        return wait_for_socket(self.fileno(), 0.0)


def wait_for_socket(fd: int, timeout: float, write: bool = False) -> bool:
    """Wait until a socket can be read, or with `write` also until it can be written."""
    if sys.platform == "win32" or not hasattr(select, "poll"):
        return any(select.select([fd], [fd] if write else [], [fd], timeout))
    poller = select.poll()
    poller.register(fd, select.POLLIN | (select.POLLOUT if write else 0))
    return bool(poller.poll(timeout * 1000))


def time_left(deadline: float) -> float:
    """The seconds until the deadline. Raises `NoAnswer` if there are none."""
    if (left := deadline - monotonic()) <= 0:
        raise NoAnswer
    return left

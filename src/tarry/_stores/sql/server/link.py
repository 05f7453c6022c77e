"""One of the store's own connections, and the ways in which it can fail."""

import select
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import monotonic

from tarry._stores.sql.statements import Rows, Statement

# The server ends a transaction whose client has been silent this long, which frees its locks.
ABANDONED_AFTER = 5


class Conflict(Exception):
    """The transaction met another and was not committed. Running it again may well work."""


class Lost(Exception):
    """The connection is gone, with no word on the statements last sent."""


class Silent(Lost):
    """The deadline passed."""


class Link(ABC):
    in_transaction = False
    last_used = 0.0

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
    def close(self) -> None: ...

    def dropped(self) -> bool:
        """Whether the server hung up, which is all that it says unasked."""
        return ready(self.fileno(), 0.0)


def ready(fd: int, timeout: float, write: bool = False) -> bool:
    """Wait until a socket can be read, or with `write` also until it can be written."""
    if not hasattr(select, "poll"):  # Windows
        return any(select.select([fd], [fd] if write else [], [fd], timeout))
    poller = select.poll()
    poller.register(fd, select.POLLIN | (select.POLLOUT if write else 0))
    return bool(poller.poll(timeout * 1000))


def time_left(deadline: float) -> float:
    if (left := deadline - monotonic()) <= 0:
        raise Silent
    return left

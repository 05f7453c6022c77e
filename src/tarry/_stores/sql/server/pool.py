"""The common pool, with the checks and errors of an SQL server."""

from collections.abc import Callable
from time import monotonic

from tarry._stores.common.pool import ConnectionPool, PoolTimeout
from tarry._stores.sql.server.link import Link, Lost, Silent
from tarry._stores.sql.statements import Statement

# A firewall may forget a quiet connection without telling either end.
_PING_AFTER = 5.0
_PING = (Statement("SELECT 1"),)


class SQLPool(ConnectionPool[Link]):
    def __init__(self, connect: Callable[[], Link], size: int) -> None:
        super().__init__(lambda _: connect(), size, self._works)

    def take(self, deadline: float, extend: Callable[[], float] | None = None) -> Link:
        try:
            return super().take(deadline, extend)
        except PoolTimeout as timeout:
            if timeout.refusal is None:
                raise Silent from None
            raise Lost(f"it has no room for another connection: {timeout.refusal}") from None

    def _works(self, connection: Link, idle_seconds: float, deadline: float) -> bool:
        if connection.dropped():
            return False
        if idle_seconds > _PING_AFTER:
            now = monotonic()
            try:
                connection.exchange(_PING, now + min(1.0, (deadline - now) / 4))
            except Lost:
                self.close_idle()  # the others have been idle for even longer
                return False
        return True

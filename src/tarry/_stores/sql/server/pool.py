"""The common pool, with the checks and errors of an SQL server."""

from collections.abc import Callable
from time import monotonic

from tarry._stores.common.pool import ConnectionPool, PoolTimeout, ServerFull
from tarry._stores.sql.server.connection import ConnectionLost, NoAnswer, SQLConnection
from tarry._stores.sql.statements import Statement

# A firewall may drop an idle connection without telling either end.
_PING_AFTER = 5.0
_PING = (Statement("SELECT 1"),)


class SQLPool(ConnectionPool[SQLConnection]):
    def __init__(self, connect: Callable[[], SQLConnection], size: int | None) -> None:
        super().__init__(self._connect_or_wait, size, self._works)
        self._new_connection = connect

    def _connect_or_wait(self, deadline: float) -> SQLConnection:
        try:
            return self._new_connection()
        except ConnectionLost as error:
            # A proxy, or a server in another language, may report that it is full in words that
            # tarry does not know. If the server is down instead, the open connections fail too.
            if self._in_use and not isinstance(error, NoAnswer):
                raise ServerFull(error) from None
            raise

    def take(self, deadline: float, extend: Callable[[], float] | None = None) -> SQLConnection:
        try:
            return super().take(deadline, extend)
        except PoolTimeout as timeout:
            if timeout.refusal is None:
                raise NoAnswer from None
            raise ConnectionLost(
                f"it has no room for another connection: {timeout.refusal}"
            ) from None

    def _works(self, connection: SQLConnection, idle_seconds: float, deadline: float) -> bool:
        if connection.closed_by_server():
            return False
        if idle_seconds > _PING_AFTER:
            now = monotonic()
            try:
                connection.exchange(_PING, now + min(1.0, (deadline - now) / 4))
            except ConnectionLost:
                self.close_idle()  # the others have been idle for even longer
                return False
        return True

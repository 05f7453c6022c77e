"""The store behind mysql:// and mariadb://."""

from collections.abc import Callable, Sequence

from tarry._stores.common.notifier import Callback, Notifier
from tarry._stores.common.url import parse_url
from tarry._stores.contract import JobRow, RecordChange
from tarry._stores.sql.mysql import conditional
from tarry._stores.sql.mysql.connection import MySQLConnection
from tarry._stores.sql.mysql.dialect import MySQLDialect
from tarry._stores.sql.mysql.options import read_options
from tarry._stores.sql.server.store import ServerStore
from tarry._stores.sql.statements import Names, Statement


class MySQLStore(ServerStore):
    pushes = False

    def __init__(self, url: str, *, namespace: str, timeout: float, migrate: bool) -> None:
        parsed, prefix = parse_url(url), Names(namespace, "`").prefix
        super().__init__(MySQLDialect(prefix, timeout), parsed, namespace, timeout, migrate)
        self._options = read_options(parsed)
        self._borrowed_sql = MySQLDialect(prefix, timeout, locks_gaps=True)  # at REPEATABLE READ
        self._notifier = Notifier()

    def _connect(self) -> MySQLConnection:
        return MySQLConnection(self._url, self._options, self._names, self.timeout)

    def _conditional_insert(self, job: JobRow, changes: Sequence[RecordChange]) -> list[Statement]:
        return conditional.statements(job, changes)

    def publish(self, channel: str, message: str = "") -> None:
        self._notifier.publish(channel, message)

    def listen(self, channel: str, callback: Callback) -> Callable[[], None]:
        return self._notifier.listen(channel, callback)

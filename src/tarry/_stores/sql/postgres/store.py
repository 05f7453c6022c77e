"""The store behind postgresql://."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from tarry._errors import TarryError
from tarry._stores.common.notifier import Callback
from tarry._stores.common.url import parse_url
from tarry._stores.contract import JobRow, RecordChange
from tarry._stores.sql.postgres import conditional
from tarry._stores.sql.postgres.connection import PostgresConnection
from tarry._stores.sql.postgres.dialect import PostgresDialect
from tarry._stores.sql.postgres.notifier import PostgresNotifier
from tarry._stores.sql.postgres.options import read_options
from tarry._stores.sql.server.store import ServerStore
from tarry._stores.sql.statements import Names, Rows, Statement, only


class PostgresStore(ServerStore):
    def __init__(self, url: str, *, namespace: str, timeout: float, migrate: bool) -> None:
        parsed, prefix = parse_url(url), Names(namespace, '"').prefix
        super().__init__(PostgresDialect(prefix), parsed, namespace, timeout, migrate)
        self._options = read_options(parsed, timeout)
        self._notifier = PostgresNotifier(
            f"{prefix}hints", self._ask, self._connect, lambda: self._pool.starved, timeout
        )
        self._namespace = namespace
        self._direct: bool | None = None

    def _connect(self) -> PostgresConnection:
        connection = PostgresConnection(self._url, self._options, self._names, self.timeout)
        self._direct = connection.direct
        return connection

    def _ask(self, statement: Statement) -> Rows:
        return self._query(lambda: only(statement))

    def _full_names(self) -> Names:
        # A caller may have another search_path, such as one for each tenant.
        find = (
            "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = '{jobs}'::regclass"
        )
        return Names(self._namespace, '"', self._ask(Statement(find))[0][0])

    @property
    def pushes(self) -> bool:  # type: ignore[override]
        """False behind a pooler. Only a connection can tell, so the first use may open one."""
        if self._direct is None:
            with suppress(TarryError):
                self._query(self._sql.now)
            self._direct = bool(self._direct)
        return self._direct

    def _conditional_insert(self, job: JobRow, changes: Sequence[RecordChange]) -> list[Statement]:
        return conditional.statements(job, changes)

    def publish(self, channel: str, message: str = "") -> None:
        self._notifier.publish(channel, message)

    def listen(self, channel: str, callback: Callback) -> Callable[[], None]:
        return self._notifier.listen(channel, callback)

    def close(self) -> None:
        self._notifier.close()
        super().close()

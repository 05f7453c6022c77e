"""The store contract in terms of a dialect's statements and a way to run them."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from tarry._errors import ConfigError
from tarry._stores.contract import (
    Claimed,
    Decide,
    JobFilter,
    JobRow,
    NewJob,
    Outlook,
    Purged,
    Record,
    State,
    Store,
    Success,
)
from tarry._stores.sql import reads, schema, writes
from tarry._stores.sql.dialect import Dialect
from tarry._stores.sql.statements import Names, Program, Statement

T = TypeVar("T")


class SQLStore(Store):
    def __init__(self, dialect: Dialect, namespace: str, timeout: float, migrate: bool) -> None:
        self.timeout = timeout
        self._sql = dialect
        self._names = Names(namespace, dialect.quote)
        self._may_migrate = migrate
        self._checked = False

    @abstractmethod
    def _query(self, program: Callable[[], Program[T]]) -> T:
        """Run statements that only read."""

    @abstractmethod
    def _commit(self, program: Callable[[], Program[T]]) -> T:
        """Run statements in one transaction, from the start again if that is safe and needed."""

    def _read(self, program: Callable[[], Program[T]]) -> T:
        if not self._checked:
            self._check_schema()
        return self._query(program)

    def _write(self, program: Callable[[], Program[T]]) -> T:
        if not self._checked:
            self._check_schema()
        return self._commit(program)

    def _pending(self) -> list[str]:
        return schema.upgrade(self._sql.name, self._query(self._sql.version), self.description)

    def _check_schema(self) -> None:
        if self._pending():
            if not self._may_migrate:
                raise ConfigError(
                    f"{self.description} has a missing or older schema: run `tarry migrate`"
                )
            self.migrate()
        self._checked = True

    def migrate(self) -> tuple[int, int]:
        def program() -> Program[tuple[int, int]]:
            version = yield from self._sql.version()
            for text in schema.upgrade(self._sql.name, version, self.description):
                yield Statement(text)
            return version, len(schema.migrations(self._sql.name))

        return self._commit(lambda: self._sql.migrating(program()))

    def migration_sql(self) -> str:
        return "\n".join(f"{text.format_map(self._names)};\n" for text in self._pending())

    def insert(self, jobs: Sequence[NewJob]) -> None:
        if jobs:
            self._write(lambda: self._sql.insert(jobs))

    def poll(self) -> Outlook:
        outlook = self._read(lambda: reads.outlook(self._sql))
        if outlook.next_due is None or outlook.next_due > outlook.now:
            return outlook
        self._write(lambda: writes.promote(self._sql))
        return self._read(lambda: reads.outlook(self._sql))

    def claim(self, queue: str, limit: int, token: str, unless: str) -> list[Claimed]:
        return self._write(lambda: self._sql.claim(queue, limit, token, unless))

    def finish(self, successes: Sequence[Success]) -> list[str]:
        return self._write(lambda: self._sql.finish(successes)) if successes else []

    def transact(
        self,
        decide: Decide[T],
        *,
        jobs: Collection[str] = (),
        records: Collection[str] = (),
        skip_locked: bool = False,
    ) -> T:
        return self._write(lambda: writes.transact(self._sql, decide, jobs, records, skip_locked))

    def get(self, ids: Collection[str]) -> dict[str, JobRow]:
        return self._read(lambda: reads.get(self._sql, ids))

    def find(self, where: JobFilter, limit: int, before: str | None = None) -> list[JobRow]:
        return self._read(lambda: reads.find(self._sql, where, limit, before))

    def count(self) -> dict[str, dict[State, int]]:
        return self._read(lambda: reads.count(self._sql))

    def read(self, keys: Collection[str]) -> dict[str, bytes]:
        return self._read(lambda: reads.read(self._sql, keys))

    def scan(
        self, prefix: str, limit: int, after: str | None = None, *, values: bool = True
    ) -> list[Record]:
        return self._read(lambda: reads.scan(self._sql, prefix, limit, after, values))

    def purge(self, limit: int, at_most: int) -> Purged:
        return self._write(lambda: writes.purge(self._sql, limit, at_most))

    def now(self) -> float:
        return self._read(self._sql.now)

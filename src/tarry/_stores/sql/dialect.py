"""The few statements that differ between servers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tarry._stores.contract import Claimed, JobRow, NewJob, State, Success
from tarry._stores.sql.statements import Program

# In the order of JobRow's fields.
COLUMNS = ", ".join(JobRow.__struct_fields__)
ACTIVE = (State.READY, State.RUNNING)

Tally = Counter[tuple[str, str, str]]  # changes by state, queue and task


def job_row(row: Sequence[Any]) -> JobRow:
    job = JobRow(*row)
    job.state, job.watched = State(job.state), bool(job.watched)
    return job


class Dialect(ABC):
    name: str
    quote = '"'
    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def in_state(self, state: State) -> str:
        """The condition for a state, spelt so that the planner sees its partial indexes."""
        resting = "" if state in ACTIVE else " AND state NOT IN ('ready', 'running')"
        return f"state = '{state}'{resting}"

    def using(self, index: str) -> str:
        """What follows the jobs table's name to make the planner take one of its indexes."""
        return ""

    @abstractmethod
    def among(self, column: str, values: Collection[Any]) -> tuple[str, list[Any]]:
        """A condition and its parameters, for any number of values but none."""

    @abstractmethod
    def now(self) -> Program[float]: ...

    @abstractmethod
    def version(self) -> Program[int]:
        """The schema's version, which is 0 before the first migration."""

    @abstractmethod
    def insert(self, jobs: Sequence[NewJob]) -> Program[None]: ...

    @abstractmethod
    def claim(self, queue: str, limit: int, token: str, unless: str) -> Program[list[Claimed]]: ...

    @abstractmethod
    def finish(self, successes: Sequence[Success]) -> Program[list[str]]: ...

    @abstractmethod
    def lock_records(self, keys: Sequence[str]) -> Program[list[tuple[str, bytes, float | None]]]:
        """Lock sorted keys, absent ones too, and give each stored one's value and expiry."""

    @abstractmethod
    def put_records(self, records: Sequence[tuple[str, bytes, float | None]]) -> Program[None]: ...

    @abstractmethod
    def add_to_tallies(self, changes: Sequence[tuple[str, str, str, int]]) -> Program[None]: ...

    @abstractmethod
    def tidy_tallies(self) -> Program[None]: ...

    def tally(self, changes: Tally) -> Program[None]:
        rows = [(*group, n) for group, n in changes.items() if n and group[0] not in ACTIVE]
        if rows:
            yield from self.add_to_tallies(rows)

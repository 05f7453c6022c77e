"""In tests, a stand-in for a transaction of the user's, which the test's store cannot join.

An enqueue is stored at once, so the test can read its job. A rollback undoes it. Under `inline`,
no job runs until the transaction has ended.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import JobRow, Store, Transaction

T = TypeVar("T")

_open: list["SimulatedTransaction"] = []  # of all threads, outermost first


class _Write(NamedTuple):
    store: Store
    tx: JobTransaction
    jobs_before: dict[str, JobRow]
    records_before: dict[str, bytes]

    def undo(self) -> None:
        written = self.tx.raw
        ids = {*written.added, *written.saved}
        keys = {*written.puts, *written.deletes} - self.tx.timers.keys()  # a spare timer is safe

        def decide(tx: Transaction) -> None:
            for job_id, row in list(tx.jobs.items()):
                if before := self.jobs_before.get(job_id):
                    for name in row.__struct_fields__:
                        setattr(row, name, getattr(before, name))
                    tx.save(row)
                else:
                    tx.remove(row)
            for key in keys:
                if key in self.records_before:
                    tx.put(key, self.records_before[key])
                else:
                    tx.delete(key)

        self.store.transact(decide, jobs=ids, records=keys)


class SimulatedTransaction:
    """One transaction or savepoint. `owns` tells whether a `connection=` belongs to it."""

    def __init__(
        self, engine: Engine, owns: Callable[[object], bool], outer: "SimulatedTransaction | None"
    ) -> None:
        self._engine, self._owns, self._outer = engine, owns, outer
        # A transaction that began before `inline` is the test's own, and holds back no job.
        self._inline = engine.inline
        self._writes: list[_Write] = []
        self._run_at_end = False
        _open.append(self)

    def apply(
        self,
        connection: object,
        decide: Callable[[JobTransaction], T],
        jobs: Iterable[str],
        records: Iterable[str],
    ) -> T:
        """Commit `decide` to the store, and remember how to undo it."""
        engine = self._engine

        def recorded(tx: JobTransaction) -> tuple[T, _Write]:
            rows = {job_id: replace(row) for job_id, row in tx.raw.jobs.items()}
            write = _Write(engine.core.store, tx, rows, dict(tx.raw.records))
            return decide(tx), write

        result, write = engine.transact(recorded, jobs, records)
        self._writes.append(write)
        if engine.inline and connection is self:  # a job with `connection=` waits for a drain
            engine.inline()
        return result

    def end(self, *, committed: bool) -> None:
        """Keep or undo the enqueues. Then call `run_held_jobs`."""
        _open.remove(self)
        if not committed:
            for write in reversed(self._writes):
                write.undo()
        elif self._outer:
            self._outer._writes += self._writes

    def run_held_jobs(self) -> None:
        if self._run_at_end and self._engine.inline:
            self._engine.inline()


def find(engine: Engine, connection: object) -> SimulatedTransaction | None:
    """Return the innermost one that an enqueue with this connection joins."""
    for each in reversed(_open):
        if each is connection:
            return each
        # On a real store, `connection=` really joins the transaction.
        if each._engine is engine and engine.core.test_store and each._owns(connection):
            return each
    return None


def hold_jobs(engine: Engine) -> bool:
    """If jobs must not run inline now, arrange that they run later and return True."""
    for each in _open:
        if each._engine is engine and each._inline is engine.inline:
            each._run_at_end = True
            return True
    return False

"""Django's database connections: joining their transactions, and renewing them around jobs."""

from typing import Any
from weakref import WeakKeyDictionary

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections, transaction

from tarry._app import App
from tarry._jobs.api.call import Call
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.simulated_transaction import SimulatedTransaction
from tarry._stores.contract import JobRow
from tarry.contrib._after_commit import submission
from tarry.contrib.django._test_hooks import innermost_block

# For each connection, the ids of the jobs that only its open transaction can see.
_uncommitted: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def open_transaction(engine: Engine, alias: str) -> object:
    """The connection to the store's database, if it is inside `atomic()`. In tests, a stand-in."""
    if engine.core.test_store or engine.inline:
        return innermost_block(connections[alias])
    return connections[alias] if connections[alias].in_atomic_block else None


def remember_uncommitted(app: App, job_id: str) -> None:
    """If the job has just joined a transaction, let `read_job` find it there."""
    connection: Any = app._engine.open_transaction and app._engine.open_transaction()
    if connection is not None and not isinstance(connection, SimulatedTransaction):
        ids = _uncommitted.setdefault(connection, set())
        ids.add(job_id)
        transaction.on_commit(ids.clear, connection.alias)


def read_job(app: App, job_id: str) -> JobRow:
    """Read a job, even one that this transaction has enqueued. Raises `JobNotFound`."""
    connection = app._engine.open_transaction and app._engine.open_transaction()
    # A read through the caller's connection takes a lock, so it is only for the caller's own jobs.
    if connection is not None and job_id in _uncommitted.get(connection, ()):
        store = app._core.store
        if row := store.transact_on(connection, lambda tx: tx.jobs.get(job_id), jobs=[job_id]):
            return row
    return app.job(job_id)._row()


def enqueue_after_commit(*calls: Call[Any], using: str | None = None) -> None:
    """Enqueue calls when the current transaction commits, or now if there is none.

    Use this when the transaction's database is not the store. If it is the store, a plain enqueue
    is safer, because the job commits with the data. A rollback drops the calls.

    Args:
        *calls: Calls from a task's `prepare()`.
        using: The database's alias in `DATABASES`. The default is "default".

    Raises:
        InvalidArgument: A call is not valid, or has `connection=`.

    Example:
        with transaction.atomic():
            enqueue_after_commit(welcome.prepare(user))
    """
    if calls:
        transaction.on_commit(submission(calls).store, using)


class JobConnections:
    """Closes old and broken connections around a job, as Django does around a request."""

    def __enter__(self) -> None:
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:  # a test runs jobs inside its own transaction
                connection.close_if_unusable_or_obsolete()

    def __exit__(self, *_: object) -> None:
        self.__enter__()

    async def __aenter__(self) -> None:
        # Give the job its own thread. Otherwise the queries of all async jobs would share one.
        self._thread = ThreadSensitiveContext()
        await self._thread.__aenter__()  # type: ignore[no-untyped-call]

    async def __aexit__(self, *error: object) -> None:
        try:
            await sync_to_async(connections.close_all)()
        finally:
            await self._thread.__aexit__(*error)  # type: ignore[no-untyped-call]

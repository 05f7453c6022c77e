"""Django's database connections: joining their transactions, and renewing them around jobs."""

from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections, transaction

from tarry._jobs.calls import Call
from tarry._jobs.engine import Engine
from tarry.contrib._committing import submission


def open_transaction(engine: Engine, alias: str) -> object:
    """The connection to the store's database, if it is inside `atomic()`."""
    if engine.core.stand_in or engine.inline:
        return None
    return connections[alias] if connections[alias].in_atomic_block else None


def enqueue_after_commit(*calls: Call[Any], using: str | None = None) -> None:
    """Enqueue calls once the database `using` commits, or now outside `atomic()`.

    This is for a database other than the store's. On the store's own, a plain enqueue is safer.
    """
    if calls:
        transaction.on_commit(submission(calls).store, using)


class JobConnections:
    """Gives a job what Django gives a request."""

    def __enter__(self) -> None:
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:  # that of a test, which runs jobs on its own thread
                connection.close_if_unusable_or_obsolete()

    def __exit__(self, *_: object) -> None:
        self.__enter__()

    async def __aenter__(self) -> None:
        # Without a thread of its own, every async job's queries would queue for the same one.
        self._thread = ThreadSensitiveContext()
        await self._thread.__aenter__()  # type: ignore[no-untyped-call]

    async def __aexit__(self, *error: object) -> None:
        try:
            await sync_to_async(connections.close_all)()
        finally:
            await self._thread.__aexit__(*error)  # type: ignore[no-untyped-call]

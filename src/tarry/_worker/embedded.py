"""A worker inside the current process."""

from typing import TYPE_CHECKING, Self

from tarry._jobs.state.engine import Engine
from tarry._worker.settings import WorkerSettings

if TYPE_CHECKING:
    from tarry._worker.supervisor.supervisor import Supervisor


class Worker:
    """Runs jobs on threads, so nothing is isolated and a sync job's timeout is not enforced."""

    def __init__(self, engine: Engine, settings: WorkerSettings) -> None:
        self._engine, self._settings = engine, settings
        self._supervisor: Supervisor | None = None

    def __enter__(self) -> Self:
        from tarry._worker.supervisor.supervisor import Supervisor

        supervisor = Supervisor(self._engine, self._settings, None)
        supervisor.start()
        self._supervisor = supervisor
        return self

    def __exit__(self, *_: object) -> None:
        if self._supervisor:
            self._supervisor.stop()
            self._supervisor = None

    async def __aenter__(self) -> Self:
        import asyncio

        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.__exit__)

"""A worker inside the current process."""

from typing import TYPE_CHECKING, Self

from tarry._errors import ConfigError
from tarry._jobs.state.engine import Engine
from tarry._worker.settings import WorkerSettings

if TYPE_CHECKING:
    import asyncio

    from tarry._worker.supervisor.supervisor import Supervisor


class Worker:
    """A worker on threads of this process, from `App.worker`. Use it in `with` or `async with`.

    It has no child processes, so nothing is isolated and a sync job's timeouts are not enforced.
    """

    def __init__(self, engine: Engine, settings: WorkerSettings, shares_loop: bool) -> None:
        self._engine, self._settings, self._shares_loop = engine, settings, shares_loop
        self._supervisor: Supervisor | None = None

    def _start(self, loop: "asyncio.AbstractEventLoop | None") -> Self:
        from tarry._worker.supervisor.supervisor import Supervisor  # most apps only enqueue

        supervisor = Supervisor(self._engine, self._settings, None, loop=loop)
        supervisor.start()
        self._supervisor = supervisor
        return self

    def __enter__(self) -> Self:
        if self._shares_loop:
            raise ConfigError('loop="current" needs `async with app.worker(...)`')
        return self._start(None)

    def __exit__(self, *_: object) -> None:
        if self._supervisor:
            self._supervisor.stop()
            self._supervisor = None

    async def __aenter__(self) -> Self:
        import asyncio

        loop = asyncio.get_running_loop() if self._shares_loop else None
        return await asyncio.to_thread(self._start, loop)

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.__exit__)

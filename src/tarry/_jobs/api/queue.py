"""A handle on one queue."""

from tarry._core import checks
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.queues import PAUSED
from tarry._stores.contract import JOBS_CHANNEL


class Queue:
    def __init__(self, engine: Engine, name: str) -> None:
        self._core = engine.core
        self.name = checks.name(name, "queue")
        self._key = PAUSED + self.name

    def pause(self) -> None:
        """Have no worker claim from this queue. Running jobs go on, and enqueueing still works."""
        self._core.store.transact(lambda tx: tx.put(self._key, b"1"))

    async def apause(self) -> None:
        await self._core.offload(self.pause)

    def resume(self) -> None:
        self._core.store.transact(lambda tx: tx.delete(self._key))
        self._core.store.publish(JOBS_CHANNEL, self.name)

    async def aresume(self) -> None:
        await self._core.offload(self.resume)

    def is_paused(self) -> bool:
        return bool(self._core.store.read([self._key]))

    async def ais_paused(self) -> bool:
        return await self._core.offload(self.is_paused)

    def __repr__(self) -> str:
        return f"<Queue {self.name}>"

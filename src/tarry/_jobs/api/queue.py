"""A handle on one queue."""

from tarry._core import checks
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.queues import PAUSED
from tarry._stores.contract import JOBS_CHANNEL


class Queue:
    """A handle on one queue, from `App.queue`. A queue needs no declaration.

    Attributes:
        name: The queue's name.
    """

    def __init__(self, engine: Engine, name: str) -> None:
        self._core = engine.core
        self.name = checks.name(name, "queue")
        self._key = PAUSED + self.name

    def pause(self) -> None:
        """Stop all workers from taking its jobs. Running jobs go on, and enqueueing still works."""
        self._core.store.transact(lambda tx: tx.put(self._key, b"1"))

    async def apause(self) -> None:
        """The async form of `pause`."""
        await self._core.offload(self.pause)

    def resume(self) -> None:
        """Let workers take its jobs again. It does nothing if the queue is not paused."""
        self._core.store.transact(lambda tx: tx.delete(self._key))
        self._core.store.publish(JOBS_CHANNEL, self.name)

    async def aresume(self) -> None:
        """The async form of `resume`."""
        await self._core.offload(self.resume)

    def is_paused(self) -> bool:
        """Read from the store whether the queue is paused."""
        return bool(self._core.store.read([self._key]))

    async def ais_paused(self) -> bool:
        """The async form of `is_paused`."""
        return await self._core.offload(self.is_paused)

    def __repr__(self) -> str:
        return f"<Queue {self.name}>"

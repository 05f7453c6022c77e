"""Sync and async I/O. The cache's logic is written once, as coroutines that use either."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from contextvars import Context
from time import monotonic
from typing import Any, Protocol, TypeVar

import msgspec

from tarry._cache.single_flight import OneShotEvent, SingleFlight
from tarry._core.carried import Carried
from tarry._core.offload import Offload
from tarry._errors import InvalidArgument
from tarry._forking import start_thread

T = TypeVar("T")

Work = Coroutine[Any, Any, T]


class LoaderIsAsync(InvalidArgument):
    """A loader that was called as a sync function has returned a coroutine."""


class Decoder(Protocol):
    def decode(self, data: bytes, what: str) -> Any: ...

    async def adecode(self, data: bytes, what: str) -> Any: ...


class IOBackend(ABC):
    @abstractmethod
    async def call_store(self, function: Callable[..., T], *args: Any) -> T:
        """Call the store."""

    @abstractmethod
    async def wait(self, event: OneShotEvent, deadline: float) -> None: ...

    @abstractmethod
    async def load(self, loader: Callable[[], Any], context: Context | None) -> Any: ...

    @abstractmethod
    async def decode(self, codec: Decoder, data: bytes, what: str) -> Any: ...

    @abstractmethod
    async def run_with_carried(
        self, carried: Carried, captured: dict[str, msgspec.Raw], work: Callable[[], Work[None]]
    ) -> None:
        """Do background work with the context variables that were captured from its caller."""

    @abstractmethod
    async def run_as_leader(self, flight: SingleFlight, work: Work[None], shielded: bool) -> None:
        """Run a load. If `shielded`, cancelling this caller does not stop it for the others."""

    @abstractmethod
    def spawn(self, flight: SingleFlight, work: Work[None]) -> bool:
        """Run a load in the background, in an empty context. False if that is impossible."""


def run_sync(work: Work[T]) -> T:
    """Run a coroutine that uses `SyncIO`. It never suspends, so it needs no event loop."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call was suspended")


class SyncIO(IOBackend):
    async def call_store(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def wait(self, event: OneShotEvent, deadline: float) -> None:
        blocker = threading.Lock()
        blocker.acquire()
        event.listen(blocker.release)
        try:
            blocker.acquire(timeout=min(max(0.0, deadline - monotonic()), threading.TIMEOUT_MAX))
        finally:
            event.listeners.pop(blocker.release, None)

    async def load(self, loader: Callable[[], Any], context: Context | None) -> Any:
        value = loader() if context is None else context.run(loader)
        if inspect.iscoroutine(value):
            value.close()
            raise LoaderIsAsync("the loader is async: use `async def` or aget_or_load()")
        return value

    async def decode(self, codec: Decoder, data: bytes, what: str) -> Any:
        return codec.decode(data, what)

    async def run_with_carried(
        self, carried: Carried, captured: dict[str, msgspec.Raw], work: Callable[[], Work[None]]
    ) -> None:
        with (carried.scope or nullcontext)():
            carried.restore(captured)
            await work()

    async def run_as_leader(self, flight: SingleFlight, work: Work[None], shielded: bool) -> None:
        await work

    def spawn(self, flight: SingleFlight, work: Work[None]) -> bool:
        return start_thread("tarry-cache-refresh", lambda: run_sync(work)) is not None


SYNC_IO = SyncIO()


class AsyncIO(IOBackend):
    """The methods import asyncio themselves, because programs that don't use it start faster."""

    def __init__(self) -> None:
        # These are not the app's threads. A cache that is down must not fail or delay calls about
        # jobs.
        self._offload = Offload()
        self._tasks: set[object] = set()  # a loop keeps only weak references

    async def call_store(self, function: Callable[..., T], *args: Any) -> T:
        return await self._offload(function, *args)

    async def wait(self, event: OneShotEvent, deadline: float) -> None:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        event.listen(wake)
        timer = loop.call_later(deadline - monotonic(), woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            event.listeners.pop(wake, None)

    async def load(self, loader: Callable[[], Any], context: Context | None) -> Any:
        import asyncio

        if context is not None:
            return await asyncio.create_task(self.load(loader, None), context=context)
        value = loader()
        return await value if inspect.isawaitable(value) else value

    async def decode(self, codec: Decoder, data: bytes, what: str) -> Any:
        return await codec.adecode(data, what)

    async def run_with_carried(
        self, carried: Carried, captured: dict[str, msgspec.Raw], work: Callable[[], Work[None]]
    ) -> None:
        async with (carried.scope or nullcontext)():
            await carried.arestore(captured)
            await work()

    async def run_as_leader(self, flight: SingleFlight, work: Work[None], shielded: bool) -> None:
        import asyncio

        flight.loop = asyncio.get_running_loop()
        await (asyncio.shield(self._start(flight, work, None)) if shielded else work)

    def spawn(self, flight: SingleFlight, work: Work[None]) -> bool:
        import asyncio

        flight.loop = asyncio.get_running_loop()
        self._start(flight, work, Context())
        return True

    def _start(self, flight: SingleFlight, work: Work[None], context: Context | None) -> Any:
        import asyncio

        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: flight.complete())  # it may be cancelled before it starts
        return task

"""Running blocking store calls for async callers, on a bounded number of threads."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import ParamSpec, TypeVar

from tarry._errors import StoreUnavailable
from tarry._forking import reset_after_fork, reset_if_patched

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 8


class Offload:
    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "tarry-io")
        self._failure = (0.0, "")

    def submit(self, function: Callable[[], T]) -> Future[T]:
        reset_if_patched()
        return self._executor.submit(function)

    async def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        import asyncio  # slow to import, and already loaded if this is reached

        queued, context = monotonic(), contextvars.copy_context()

        def call() -> T:
            # A call that was queued during a failure fails too. Otherwise each queued call would
            # add a whole timeout to the wait.
            failed, why = self._failure
            if failed > queued:
                raise StoreUnavailable(why)
            try:
                return context.run(function, *args, **kwargs)
            except StoreUnavailable as error:
                self._failure = (monotonic(), str(error))
                raise

        return await asyncio.wrap_future(self.submit(call))

"""Running a coroutine that a sync function has returned."""

import contextvars
from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def finish(value: Any, loop: "Callable[[], AbstractEventLoop] | None" = None) -> Any:
    """Return `value`. If it is a coroutine, block until it ends, and return its result.

    It runs with the caller's context variables on `loop()`, which must be running in another
    thread. Without `loop` it gets a loop of its own.
    """
    if type(value) is not CoroutineType:
        return value
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    if loop is not None:
        return asyncio.run_coroutine_threadsafe(value, loop()).result()
    with ThreadPoolExecutor(1) as thread:  # the calling thread may have a loop already
        return thread.submit(contextvars.copy_context().run, asyncio.run, value).result()

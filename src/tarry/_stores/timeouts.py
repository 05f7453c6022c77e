"""A shorter timeout for some of the calls to a store.

The cache stops waiting for a silent store sooner than the app does, because it can compute the
value instead. Both use the same store object, and so the same connections.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_limit: ContextVar[float] = ContextVar("tarry_timeout_limit", default=math.inf)


def call_timeout(store_timeout: float) -> float:
    """The timeout of the current call. A store computes each of the call's deadlines from it."""
    return min(store_timeout, _limit.get())


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """For one of several calls that share a deadline, which is a time of `time.monotonic`."""
    token = _limit.set(min(_limit.get(), max(deadline - time.monotonic(), 0.05)))
    try:
        yield
    finally:
        _limit.reset(token)


def with_timeout(seconds: float, method: Callable[P, T]) -> Callable[P, T]:
    """Wrap a store's method, so that its timeout is at most `seconds`."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _limit.set(seconds)
        try:
            return method(*args, **kwargs)
        finally:
            _limit.reset(token)

    return call

"""Going on with the rest while a part of a store is down. Only a store with partitions has parts.

A worker's own threads and the cache do this. Other callers wait for a failover, and get the whole
answer or an error.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from tarry._stores.contract import RecordLocked

P = ParamSpec("P")
T = TypeVar("T")

_skipping: ContextVar[bool] = ContextVar("tarry_skipping", default=False)


class PartDown(RecordLocked):
    """Nothing was sent. It is a `RecordLocked`, so that a batch is split around that part."""


def is_skipping() -> bool:
    return _skipping.get()


@contextlib.contextmanager
def skipping_outages() -> Iterator[None]:
    """Inside, lists leave out a part that is down, and a call that needs it fails at once."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def skipping(method: Callable[P, T]) -> Callable[P, T]:
    """Wrap a store's method in `skipping_outages`, at less cost for each call."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _skipping.set(True)
        try:
            return method(*args, **kwargs)
        finally:
            _skipping.reset(token)

    return call

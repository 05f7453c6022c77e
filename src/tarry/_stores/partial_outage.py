"""Going on with the rest while a part of a store is down. Only a store with partitions has parts.

A worker's own threads and the cache do this. Other callers wait for a failover, and get the whole
answer or an error.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from tarry._errors import StoreUnavailable
from tarry._stores.contract import RecordLocked

P = ParamSpec("P")
T = TypeVar("T")

_skipping: ContextVar[bool] = ContextVar("tarry_skipping", default=False)
_left_out: ContextVar[list[StoreUnavailable] | None] = ContextVar("tarry_left_out", default=None)


class PartDown(RecordLocked):
    """Nothing was sent. It is a `RecordLocked`, so that a batch is split around that part."""


def is_skipping() -> bool:
    return _skipping.get()


@contextlib.contextmanager
def skipping_outages() -> Iterator[None]:
    """Inside, a call that needs a part that is down fails at once."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


@contextlib.contextmanager
def partial_lists() -> Iterator[list[StoreUnavailable]]:
    """Under `skipping_outages`, let lists leave out what is down. It gives the errors of those."""
    outer = _left_out.get()
    token = _left_out.set(errors := [] if outer is None else outer)
    try:
        yield errors
    finally:
        _left_out.reset(token)


def leave_out(error: StoreUnavailable) -> None:
    """For a store: go on without a part, or raise its error if the caller needs the whole."""
    if not is_skipping() or (errors := _left_out.get()) is None:
        raise error
    errors.append(error)


def skipping(method: Callable[P, T]) -> Callable[P, T]:
    """Wrap a store's method in `skipping_outages`, at less cost for each call."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _skipping.set(True)
        try:
            return method(*args, **kwargs)
        finally:
            _skipping.reset(token)

    return call

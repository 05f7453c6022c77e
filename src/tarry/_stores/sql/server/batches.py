"""Splitting a batch, so that no statement outgrows what a server accepts."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def split(items: Iterable[T], weigh: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Runs of items that weigh at most `limit` together. A heavier item goes by itself."""
    part: list[T] = []
    total = 0
    for item in items:
        weight = weigh(item)
        if part and total + weight > limit:
            yield part
            part, total = [], 0
        part.append(item)
        total += weight
    if part:
        yield part

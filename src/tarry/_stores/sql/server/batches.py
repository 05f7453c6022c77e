"""Splitting a batch, so that no statement is larger than a server accepts."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def split(items: Iterable[T], weigh: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Split items into groups of at most `limit` in total size. A larger item is its own group."""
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

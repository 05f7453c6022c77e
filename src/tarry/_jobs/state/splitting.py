"""Working through a batch when a few of its items are locked by a caller's open transaction."""

import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tarry._stores.contract import RecordLocked

Item = TypeVar("Item")
T = TypeVar("T")

# Each failed try waits for a lock, so the search for the locked items needs a bound.
_SEARCH_FOR = 3.0


class Applied(NamedTuple, Generic[Item, T]):
    results: list[T]  # one for each part of the batch that was applied
    locked: list[Item]  # not applied, so the caller must try them again later


def split_around_locks(
    items: Sequence[Item], apply: Callable[[Sequence[Item]], T]
) -> Applied[Item, T]:
    """Call `apply` on all items. Where it raises `RecordLocked`, try each half separately."""
    applied: Applied[Item, T] = Applied([], [])
    parts, deadline = [items] if items else [], time.monotonic() + _SEARCH_FOR
    while parts:
        part = parts.pop()
        try:
            applied.results.append(apply(part))
        except RecordLocked:
            if len(part) == 1 or time.monotonic() > deadline:
                applied.locked.extend(part)
            else:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]
    return applied

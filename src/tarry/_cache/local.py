"""The in-process tier: values by name within a budget of bytes."""

import dataclasses
import sys
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import takewhile
from pathlib import PurePath
from time import monotonic
from typing import Any
from uuid import UUID

from tarry._cache.stats import Counts
from tarry._codec import Codec, ValueCodec

_OVERHEAD = 900  # bytes of bookkeeping for a value, and for each of its tags
_PER_TAG = 450
_GROWTH = 8  # of JSON when it becomes objects, where they are not weighed
_SUSPECTED_FOR = 30.0  # a rollback is never announced
_REMEMBERED = 1024  # invalidations, for reads that are under way to be checked against

_ATOMS = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)

Shortcuts = dict[Hashable, "Held"]


class Held:
    """A value in this process. Its times are on the monotonic clock."""

    __slots__ = (
        "as_of", "call", "calm_until", "codec", "counts", "data", "due", "fresh_until", "frozen",
        "id", "names", "provisional", "shared", "shortcut", "size", "tier", "took", "used", "value",
    )  # fmt: skip

    # Set with a shortcut, for the code in `shortcut.py`
    calm_until: float
    counts: Counts
    tier: "Tier"

    def __init__(
        self, id: str, names: tuple[str, ...], call: str, data: bytes, fresh_until: float,
        took: float, as_of: float,
    ) -> None:  # fmt: skip
        self.id, self.names, self.call, self.data = id, names, call, data
        self.fresh_until, self.took = fresh_until, took
        self.as_of = as_of  # it reflects every invalidation before this
        self.provisional = False  # not in the store, so kept for a moment whatever the feed says
        self.due = False  # a draw has asked for an early refresh
        self.used = self.shared = self.frozen = False
        self.value: Any = None
        self.codec: ValueCodec | None = None
        self.shortcut: tuple[Shortcuts, Hashable] | None = None
        self.size = len(data) + _OVERHEAD + _PER_TAG * (len(names) - 1)

    def decoded_as(self, value: Any, codec: ValueCodec, types: Codec, copy: bool) -> None:
        """Keep the decoded value too, if callers may share it."""
        self.codec = codec
        references = tuple(cls for cls, it in types.registry.items() if it.is_reference)
        weight = _frozen_weight(value, references)
        if weight is not None or not copy:
            self.value, self.shared, self.frozen = value, True, weight is not None
            self.size += weight or _GROWTH * len(self.data)


def _frozen_weight(value: Any, references: tuple[type, ...]) -> int | None:
    """The bytes that a value takes, or None if a caller could change it or it must be loaded."""
    weight, pending = 0, [value]
    while pending:
        item = pending.pop()
        weight += sys.getsizeof(item)
        if type(item) in _ATOMS:
            continue
        if isinstance(item, references):
            return None
        if isinstance(item, tuple | frozenset):
            pending += item
        elif (fields := _frozen_fields(item)) is not None:
            pending += (getattr(item, name, None) for name in fields)
            weight += 16 * len(fields)
        elif not isinstance(item, Enum | PurePath):
            return None
    return weight


def _frozen_fields(item: Any) -> Collection[str] | None:
    if dataclasses.is_dataclass(item) and item.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return [field.name for field in dataclasses.fields(item)]
    if getattr(getattr(item, "__struct_config__", None), "frozen", False):
        return tuple(item.__struct_fields__)
    return None


class Tier:
    """Reading takes no lock. Eviction is first in, first out, with a second chance if used."""

    def __init__(self, capacity: int, stand_in: object) -> None:
        self.capacity, self.stand_in = capacity, stand_in
        self.size = 0
        self.synced = self.trusted_until = -1e18  # both are moved by the feed
        self.version = 0  # the number of invalidations seen
        self._recent: deque[str] = deque(maxlen=_REMEMBERED)
        self._held: OrderedDict[str, Held] = OrderedDict()
        self._tagged: dict[str, set[str]] = {}
        self._suspects: dict[str, tuple[str, float]] = {}
        self._suspected = Counter[str]()
        self._lock = threading.RLock()
        self.get = self._held.get

    def keep(self, held: Held, version: int) -> None:
        """Unless it may have been invalidated since the tier was at `version`."""
        name = held.names[0]
        with self._lock:
            if self._suspects:
                self._clear_suspects(())
                if any(tag in self._suspected for tag in held.names):
                    return
            missed = self.version - version
            if missed > len(self._recent):
                return
            if missed and not set(held.names).isdisjoint(list(self._recent)[-missed:]):
                return
            if (other := self._held.get(name)) and other.as_of > held.as_of:
                return
            self._remove(name)
            if held.size > self.capacity // 4:  # or one value would push out most others
                return
            self._held[name] = held
            for tag in held.names[1:]:
                self._tagged.setdefault(tag, set()).add(name)
            self._grow(held.size)

    def add_shortcut(self, held: Held, shortcuts: Shortcuts, key: Hashable, size: int) -> None:
        with self._lock:
            if self._held.get(held.names[0]) is held and held.shortcut is None:
                held.tier, held.shortcut = self, (shortcuts, key)
                shortcuts[key] = held
                held.size += size
                self._grow(size)

    def drop(self, names: Collection[str] | None) -> None:
        """Invalidate these keys and tags, or with None everything."""
        with self._lock:
            if names is None:
                names = list(self._held)
                self._recent.clear()
                self.version += 1
            else:
                self._recent += names
                self.version += len(names)
                self._clear_suspects(names)
            for name in names:
                for doomed in (name, *self._tagged.get(name, ())):
                    self._remove(doomed)

    def suspect(self, note: str, tag: str) -> None:
        """Keep nothing with this tag until the feed brings `note`, which a commit will release."""
        with self._lock:
            self._suspects[note] = (tag, monotonic() + _SUSPECTED_FOR)
            self._suspected[tag] += 1
            self._clear_suspects(())
            self.drop([tag])

    def _clear_suspects(self, notes: Iterable[str]) -> None:
        now = monotonic()
        lapsed = takewhile(lambda note: self._suspects[note][1] < now, self._suspects)
        for note in [*notes, *lapsed]:
            if found := self._suspects.pop(note, None):
                self._suspected[found[0]] -= 1
                if not self._suspected[found[0]]:
                    del self._suspected[found[0]]

    def _grow(self, size: int) -> None:
        self.size += size
        while self.size > self.capacity:
            name, oldest = next(iter(self._held.items()))
            if oldest.used:
                oldest.used = False
                self._held.move_to_end(name)
            else:
                self._remove(name)

    def _remove(self, name: str) -> None:
        held = self._held.pop(name, None)
        if held is None:
            return
        self.size -= held.size
        if held.shortcut and held.shortcut[0].get(held.shortcut[1]) is held:
            del held.shortcut[0][held.shortcut[1]]
        for tag in set(held.names[1:]):
            self._tagged[tag].discard(name)
            if not self._tagged[tag]:
                del self._tagged[tag]

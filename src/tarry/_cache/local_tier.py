"""The in-process tier: values by name within a budget of bytes."""

import dataclasses
import sys
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import takewhile
from pathlib import PurePath
from time import monotonic
from typing import Any
from uuid import UUID

from tarry._cache.stats import CacheCounters
from tarry._codec import Codec

_OVERHEAD = 900  # bytes of bookkeeping for a value, and for each of its tags
_PER_TAG = 450
_DECODED_SIZE_FACTOR = 8  # the assumed size of decoded objects, relative to their JSON
_BLOCKED_FOR = 30.0  # a block needs an end, because nothing reports a rollback
_RECENT_INVALIDATIONS = 1024  # reads that are running are checked against these

_IMMUTABLE_TYPES = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)

FastPathIndex = dict[Hashable, "LocalEntry"]


class LocalEntry:
    """A value in this process. Its times are on the monotonic clock."""

    __slots__ = (
        "as_of", "call_hash", "codec", "counts", "data", "fast_path", "fresh_until", "has_value",
        "id", "immutable", "load_time", "local_only", "names", "native", "no_refresh_until",
        "refresh_due", "size", "tier", "used", "value",
    )  # fmt: skip

    # These are set with `fast_path`, for the code in fast_path.py.
    no_refresh_until: float
    counts: CacheCounters
    native: Callable[[bytes], Any] | None
    tier: "LocalTier"

    def __init__(
        self,
        id: str,
        names: tuple[str, ...],
        call_hash: str,
        data: bytes,
        fresh_until: float,
        load_time: float,
        as_of: float,
    ) -> None:
        self.id, self.names, self.call_hash, self.data = id, names, call_hash, data
        self.fresh_until, self.load_time = fresh_until, load_time
        self.as_of = as_of  # it reflects every invalidation before this
        self.local_only = False  # not in the store, so it is kept briefly even if polls fail
        self.refresh_due = False  # a hit has asked for an early refresh
        self.used = self.has_value = self.immutable = False
        self.value: Any = None
        self.codec: object = None  # the one that decoded `value`
        self.fast_path: tuple[FastPathIndex, Hashable] | None = None
        self.size = len(data) + _OVERHEAD + _PER_TAG * (len(names) - 1)

    def keep_decoded(self, value: Any, codec: object, types: Codec, copy: bool) -> None:
        """Keep the decoded value too, if callers may share it."""
        self.codec = codec
        references = tuple(cls for cls, it in types.registry.items() if it.is_reference)
        size = _immutable_size(value, references)
        if size is not None or not copy:
            self.value, self.has_value, self.immutable = value, True, size is not None
            self.size += size or _DECODED_SIZE_FACTOR * len(self.data)


def _immutable_size(value: Any, references: tuple[type, ...]) -> int | None:
    """The bytes that a value takes, or None if a caller could change it or it must be loaded."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        size += sys.getsizeof(item)
        if type(item) in _IMMUTABLE_TYPES:
            continue
        if isinstance(item, references):
            return None
        if isinstance(item, tuple | frozenset):
            pending += item
        elif (fields := _frozen_fields(item)) is not None:
            pending += (getattr(item, name, None) for name in fields)
            size += 16 * len(fields)
        elif not isinstance(item, Enum | PurePath):
            return None
    return size


def _frozen_fields(item: Any) -> Collection[str] | None:
    if dataclasses.is_dataclass(item) and item.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return [field.name for field in dataclasses.fields(item)]
    if getattr(getattr(item, "__struct_config__", None), "frozen", False):
        return tuple(item.__struct_fields__)
    return None


class LocalTier:
    """Reading takes no lock. Eviction is first in, first out, with a second chance if used."""

    def __init__(self, capacity: int, test_store: object) -> None:
        self.capacity, self.test_store = capacity, test_store
        self.size = 0
        self.polled_at = self.trusted_until = -1e18  # each poll of invalidations moves both
        self.version = 0  # the number of invalidations seen
        self._recent: deque[str] = deque(maxlen=_RECENT_INVALIDATIONS)
        self._entries: OrderedDict[str, LocalEntry] = OrderedDict()
        self._tagged: dict[str, set[str]] = {}
        self._blocks: dict[str, tuple[str, float]] = {}
        self._blocked_tags = Counter[str]()
        self._lock = threading.RLock()
        self.get = self._entries.get

    def put(self, entry: LocalEntry, version: int) -> None:
        """Keep an entry, unless it may have been invalidated since the tier was at `version`."""
        name = entry.names[0]
        with self._lock:
            if self._blocks:
                self._unblock(())
                if any(tag in self._blocked_tags for tag in entry.names):
                    return
            missed = self.version - version
            if missed > len(self._recent):
                return
            if missed and not set(entry.names).isdisjoint(list(self._recent)[-missed:]):
                return
            if (other := self._entries.get(name)) and other.as_of > entry.as_of:
                return
            self._remove(name)
            if entry.size > self.capacity // 4:  # or one value would push out most others
                return
            self._entries[name] = entry
            for tag in entry.names[1:]:
                self._tagged.setdefault(tag, set()).add(name)
            self._grow(entry.size)

    def add_fast_path(
        self, entry: LocalEntry, index: FastPathIndex, key: Hashable, size: int
    ) -> None:
        with self._lock:
            if self._entries.get(entry.names[0]) is entry and entry.fast_path is None:
                entry.tier, entry.fast_path = self, (index, key)
                index[key] = entry
                entry.size += size
                self._grow(size)

    def drop(self, names: Collection[str] | None) -> None:
        """Invalidate these keys and tags, or with None everything."""
        with self._lock:
            if names is None:
                names = list(self._entries)
                self._recent.clear()
                self.version += 1
            else:
                self._recent += names
                self.version += len(names)
                self._unblock(names)
            for name in names:
                for invalid in (name, *self._tagged.get(name, ())):
                    self._remove(invalid)

    def block_tag(self, marker: str, tag: str) -> None:
        """Keep nothing with this tag until a poll returns `marker`, which needs a commit."""
        with self._lock:
            self._blocks[marker] = (tag, monotonic() + _BLOCKED_FOR)
            self._blocked_tags[tag] += 1
            self._unblock(())
            self.drop([tag])

    def _unblock(self, markers: Iterable[str]) -> None:
        now = monotonic()
        expired = takewhile(lambda marker: self._blocks[marker][1] < now, self._blocks)
        for marker in [*markers, *expired]:
            if found := self._blocks.pop(marker, None):
                self._blocked_tags[found[0]] -= 1
                if not self._blocked_tags[found[0]]:
                    del self._blocked_tags[found[0]]

    def _grow(self, size: int) -> None:
        self.size += size
        while self.size > self.capacity:
            name, oldest = next(iter(self._entries.items()))
            if oldest.used:
                oldest.used = False
                self._entries.move_to_end(name)
            else:
                self._remove(name)

    def _remove(self, name: str) -> None:
        entry = self._entries.pop(name, None)
        if entry is None:
            return
        self.size -= entry.size
        if entry.fast_path and entry.fast_path[0].get(entry.fast_path[1]) is entry:
            del entry.fast_path[0][entry.fast_path[1]]
        for tag in set(entry.names[1:]):
            self._tagged[tag].discard(name)
            if not self._tagged[tag]:
                del self._tagged[tag]

"""How each process learns of invalidations, so that it can trust its local tier.

Invalidations are appended to a few short ring buffers, which every process polls.

An invalidation inside a caller's transaction would keep its ring locked until the commit. So it is
stored as a separate record, a marker. The first process that sees a marker moves it to a ring.
"""

import random
from collections.abc import Sequence

import msgspec

from tarry._cache.records import rewrite, try_decode
from tarry._core.ids import new_id
from tarry._stores.contract import Store, Transaction

_RINGS = [f"cache/feed/{number}" for number in range(8)]
_RING_LENGTH = 100
_MARKERS = "cache/note/"
_MARKERS_AT_ONCE = 500
_KEPT_FOR = 7 * 86400.0


class _RingBuffer(msgspec.Struct):
    id: str
    count: int
    names: list[str]


def random_ring() -> str:
    return random.choice(_RINGS)


def broadcast(tx: Transaction, key: str, names: Sequence[str], *, durable: bool) -> None:
    """Append invalidated names to the ring at `key`.

    A `durable` ring has no expiry. A Redis that is short of memory still accepts such a write.
    """
    ring = try_decode(tx.records.get(key), _RingBuffer) or _RingBuffer(new_id(), 0, [])
    ring.count += len(names)
    ring.names = [*ring.names, *names][-_RING_LENGTH:]
    rewrite(tx, key, ring, None if durable else tx.now + _KEPT_FOR)


def put_marker(tx: Transaction, marker: str, name: str) -> None:
    """Record an invalidation. `InvalidationReader.poll` will return both `marker` and `name`."""
    tx.put(f"{_MARKERS}{marker}/{name}", b"{}", tx.now + _KEPT_FOR)


class InvalidationReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, _RingBuffer | None] | None = None
        self.markers: list[str] = []

    def poll(self) -> set[str] | None:
        """The names invalidated since the last call, or None if some may have been missed."""
        # Markers are read first. A marker that is moved between the two reads is then found in its
        # ring.
        markers = [it.key for it in self._store.scan(_MARKERS, _MARKERS_AT_ONCE, values=False)]
        records = self._store.read(_RINGS)
        before = self._seen
        self._seen = rings = {key: try_decode(records.get(key), _RingBuffer) for key in _RINGS}
        self.markers = markers
        if before is None or len(markers) == _MARKERS_AT_ONCE:
            return None
        names = _names_in_markers(markers)
        for key, ring in rings.items():
            old = before[key]
            if old and (ring is None or ring.id != old.id):
                return None
            if ring and (added := ring.count - (old.count if old else 0)):
                if not 0 < added <= len(ring.names):
                    return None
                names.update(ring.names[-added:])
        return names

    def move_markers(self) -> None:
        markers, ring = self.markers, random_ring()

        def decide(tx: Transaction) -> None:
            if found := [key for key in markers if key in tx.records]:
                broadcast(tx, ring, list(_names_in_markers(found)), durable=True)
                for key in found:
                    tx.delete(key)

        if markers:
            self._store.transact(decide, records=[ring, *markers])


def _names_in_markers(keys: list[str]) -> set[str]:
    return {name for key in keys for name in key.removeprefix(_MARKERS).split("/")}

"""How each process learns of invalidations, which is what lets it trust its local tier.

Invalidations are appended to a few short rings that every process polls. One made inside a caller's
transaction would keep its ring locked until the commit, so it is left as a note of its own, which
the first process to see it moves to a ring.
"""

import random
from collections.abc import Sequence

import msgspec

from tarry._cache.entries import decoded, encode
from tarry._core.ids import new_id
from tarry._stores.contract import Store, Transaction

_RINGS = [f"cache/feed/{number}" for number in range(8)]
_RING_LENGTH = 100
_NOTES = "cache/note/"
_NOTES_AT_ONCE = 500
_KEPT = 7 * 86400.0


class _Ring(msgspec.Struct):
    id: str
    count: int
    names: list[str]


def any_ring() -> str:
    return random.choice(_RINGS)


def announce(tx: Transaction, key: str, names: Sequence[str], *, vital: bool) -> None:
    """A Redis that is short of memory takes a lasting record, and whatever is written with it."""
    ring = decoded(tx.records.get(key), _Ring) or _Ring(new_id(), 0, [])
    ring.count += len(names)
    ring.names = [*ring.names, *names][-_RING_LENGTH:]
    tx.put(key, encode(ring), None if vital else tx.now + _KEPT)


def leave_note(tx: Transaction, note: str, name: str) -> None:
    """The feed will bring both the note's id and the name."""
    tx.put(f"{_NOTES}{note}/{name}", b"{}", tx.now + _KEPT)


class Reader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, _Ring | None] | None = None
        self.notes: list[str] = []

    def news(self) -> set[str] | None:
        """The names invalidated since the last call, or None if some may have been missed."""
        # Notes first: one that is moved in between is then found in its ring.
        notes = [it.key for it in self._store.scan(_NOTES, _NOTES_AT_ONCE, values=False)]
        records = self._store.read(_RINGS)
        before = self._seen
        self._seen = rings = {key: decoded(records.get(key), _Ring) for key in _RINGS}
        self.notes = notes
        if before is None or len(notes) == _NOTES_AT_ONCE:
            return None
        names = _noted(notes)
        for key, ring in rings.items():
            old = before[key]
            if old and (ring is None or ring.id != old.id):
                return None
            if ring and (fresh := ring.count - (old.count if old else 0)):
                if not 0 < fresh <= len(ring.names):
                    return None
                names.update(ring.names[-fresh:])
        return names

    def move_notes(self) -> None:
        notes, ring = self.notes, any_ring()

        def decide(tx: Transaction) -> None:
            if found := [key for key in notes if key in tx.records]:
                announce(tx, ring, list(_noted(found)), vital=True)
                for key in found:
                    tx.delete(key)

        if notes:
            self._store.transact(decide, records=[ring, *notes])


def _noted(keys: list[str]) -> set[str]:
    return {name for key in keys for name in key.removeprefix(_NOTES).split("/")}

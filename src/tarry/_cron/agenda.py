"""A worker's copy of when each schedule next needs attention, so that waiting costs nothing."""

import heapq
from collections.abc import Iterable

import msgspec

from tarry._core.paging import records as scan
from tarry._cron import records
from tarry._cron.firing import read
from tarry._cron.records import CHANGES, PREFIX, Changes, Stored
from tarry._stores.contract import Store


class Agenda:
    """Other workers' ticks are not announced, so a time here can be too early but not too late."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # with stale entries, which `_times` gives away

    def set(self, name: str, at: float | None) -> None:
        if at is None:
            self._times.pop(name, None)
        elif self._times.get(name) != at:
            self._times[name] = at
            heapq.heappush(self._heap, (at, name))
            if len(self._heap) > 2 * len(self._times) + 100:
                self._heap = sorted((at, name) for name, at in self._times.items())

    def first(self) -> float | None:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def take(self, now: float) -> list[str]:
        due: list[str] = []
        while (at := self.first()) is not None and at <= now:
            due.append(heapq.heappop(self._heap)[1])
            del self._times[due[-1]]
        return due


class Feed:
    """Follows the changes that people and other workers make to schedules."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: bytes | None = None
        self._last: tuple[str, str] | None = None

    def rewind(self) -> None:
        self._seen = self._last = None

    def news(self, known: Iterable[str]) -> dict[str, Stored | None]:
        """The schedules that may have changed since the last call. None marks one that is gone."""
        data = self._store.read([CHANGES]).get(CHANGES, b"{}")
        if data == self._seen:
            return {}
        entries = msgspec.json.decode(data, type=Changes).entries
        if self._last is not None and self._last in entries:
            names = {name for _, name in entries[entries.index(self._last) + 1 :]}
            found = read(self._store, names)
        else:
            names = set(known)
            found = {
                record.key.removeprefix(PREFIX): records.decode(record.value)
                for record in scan(self._store, PREFIX)
            }
        self._seen, self._last = data, entries[-1] if entries else None
        return {**dict.fromkeys(names), **found}

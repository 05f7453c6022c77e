"""A worker's own list of when each schedule is due, so that waiting needs no store query."""

import heapq


class WakeTimes:
    """Workers do not announce the ticks that they fire. So a time here can be too early."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # an entry that differs from `_times` is outdated

    def set(self, name: str, at: float | None) -> None:
        if at is None:
            self._times.pop(name, None)
        elif self._times.get(name) != at:
            self._times[name] = at
            heapq.heappush(self._heap, (at, name))
            if len(self._heap) > 2 * len(self._times) + 100:
                self._heap = sorted((at, name) for name, at in self._times.items())

    def earliest(self) -> float | None:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: float) -> list[str]:
        due: list[str] = []
        while (at := self.earliest()) is not None and at <= now:
            due.append(heapq.heappop(self._heap)[1])
            del self._times[due[-1]]
        return due

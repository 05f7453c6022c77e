"""How long each task's jobs usually take in an isolated child."""

from collections import defaultdict, deque
from collections.abc import Sequence

_RECENT = 16


class Durations:
    """It uses the median, because a busy host pauses a few jobs for far longer than they run."""

    def __init__(self) -> None:
        self.typical: dict[str, float] = {}
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))

    def add(self, durations: Sequence[tuple[str, float]]) -> None:
        for task, seconds in durations:
            self._recent[task].append(seconds)
        for task in dict(durations):
            recent = sorted(self._recent[task])
            self.typical[task] = recent[(len(recent) - 1) // 2]

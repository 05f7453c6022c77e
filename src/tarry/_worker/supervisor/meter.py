"""Counting a worker's runs, for its metrics and for the cluster's charts."""

import threading
from collections import Counter

from tarry._jobs.model import activity
from tarry._jobs.model.activity import Activity
from tarry._jobs.runtime.outcome import OutcomeKind
from tarry._stores.contract import Store

_FAILURES = (OutcomeKind.FAILED, OutcomeKind.TIMED_OUT, OutcomeKind.CRASHED)


class Meter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._runs: Counter[tuple[str, str, OutcomeKind]] = Counter()
        self._seconds: dict[tuple[str, str], float] = {}
        self._unreported: dict[str, Activity] = {}

    def ran(self, queue: str, task: str, kind: OutcomeKind, count: int, seconds: float) -> None:
        succeeded = kind in (OutcomeKind.SUCCEEDED, OutcomeKind.COMPLETED)
        with self._lock:
            self._runs[queue, task, kind] += count
            self._seconds[queue, task] = self._seconds.get((queue, task), 0) + count * seconds
            self._note(queue, Activity(count * succeeded, count * (kind in _FAILURES)))

    def waited(self, queue: str, seconds: float) -> None:
        with self._lock:
            self._note(queue, Activity(wait=seconds))

    def _note(self, queue: str, more: Activity) -> None:
        self._unreported.setdefault(queue, Activity()).add(more)

    def totals(
        self,
    ) -> tuple[dict[tuple[str, str, OutcomeKind], int], dict[tuple[str, str], float]]:
        """Runs by queue, task and outcome; and their seconds from claim to outcome."""
        with self._lock:
            return dict(self._runs), dict(self._seconds)

    def report(self) -> float:
        with self._lock:
            unreported, self._unreported = self._unreported, {}
        if unreported:
            activity.report(self._store, unreported)
        return 2.0

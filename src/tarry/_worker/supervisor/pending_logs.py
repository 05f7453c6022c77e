"""The log lines that children have sent, until they are stored."""

import threading
import time
from collections.abc import Iterable

from tarry._jobs.model.job_log import MAX_LOG_BYTES, LogChunk, size_of
from tarry._jobs.runtime import complete
from tarry._jobs.runtime.outcome import RunKey
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.splitting import split_around_locks

# A job that ends sooner after a line stores that line with its outcome, in the same request.
STORE_AFTER = 0.25
_RUNS_AT_ONCE = 100


class PendingLogs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._chunks: dict[RunKey, list[LogChunk]] = {}
        self._since: dict[RunKey, float] = {}

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, logs: Iterable[tuple[str, str, list[LogChunk]]]) -> None:
        now, offset = self._engine.clock.now(), self._engine.estimated_time() - time.time()
        with self._lock:
            for job_id, token, chunks in logs:
                for chunk in chunks:
                    chunk.clock_offset = round(offset, 3)
                kept = self._chunks.setdefault((job_id, token), [])
                kept += chunks
                self._since.setdefault((job_id, token), now)
                excess = size_of(kept) - MAX_LOG_BYTES  # during an outage
                while (excess := excess - len(kept[0].data)) > 0:
                    del kept[0]

    def of(self, runs: Iterable[RunKey]) -> dict[RunKey, list[LogChunk]]:
        if not self._chunks:
            return {}
        with self._lock:
            return {run: [*self._chunks[run]] for run in runs if run in self._chunks}

    def forget(self, stored: dict[RunKey, list[LogChunk]], but: Iterable[RunKey] = ()) -> None:
        with self._lock:
            for run in stored.keys() - but if stored else ():
                last = stored[run][-1].number
                if later := [chunk for chunk in self._chunks.pop(run, ()) if chunk.number > last]:
                    self._chunks[run] = later
                else:
                    self._since.pop(run, None)

    def store_due(self) -> None:
        """Store the lines of the jobs that still run."""
        now = self._engine.clock.now()
        with self._lock:
            due = [run for run, since in self._since.items() if since <= now - STORE_AFTER]
            due = sorted(due, key=self._since.__getitem__)[:_RUNS_AT_ONCE]
            self._since |= dict.fromkeys(due, now)
        split_around_locks(due, self._store)

    def _store(self, runs: Iterable[RunKey]) -> None:
        if logs := self.of(runs):
            self.forget(logs, but=complete.record_logs(self._engine, logs))

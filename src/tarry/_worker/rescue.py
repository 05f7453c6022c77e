"""Taking back the jobs of workers that have stopped reporting. Every worker does this."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from tarry._core.alerting import post_alert
from tarry._core.paging import job_pages
from tarry._jobs import lifecycle, workers
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.outcomes import RunKey
from tarry._jobs.repair import report_repairs
from tarry._jobs.workers import PREFIX, WorkerRecord
from tarry._stores.contract import FORMAT, JobFilter, RecordLocked, State
from tarry._worker.heartbeat import Heartbeat

log = logging.getLogger("tarry")

_SWEEP_AT_LEAST_EVERY = 10.0


class Rescue:
    """`holds` filters runs down to those that this worker really has."""

    def __init__(
        self, engine: Engine, heart: Heartbeat, holds: Callable[[set[RunKey]], set[RunKey]]
    ) -> None:
        self._engine, self._heart, self._holds = engine, heart, holds
        self._sweep_at = 0.0

    def step(self) -> float:
        store, heart = self._engine.core.store, self._heart
        known = {worker.id: worker for worker in workers.registered(store)}
        now = store.now()
        lost = {w.id for w in known.values() if self._is_lost(w.seen, w.lease, now)} - {heart.id}
        # The sweep also finds jobs whose worker has no record, or that were locked at its rescue.
        if lost or monotonic() >= self._sweep_at:
            alive = known.keys() - lost | {heart.id}
            for page in job_pages(store, JobFilter(State.RUNNING), 1000):
                runs = {(row.id, row.token or "") for row in page if row.min_format <= FORMAT}
                self._take_back([run for run in runs if _worker_of(run) not in alive])
                own = {run for run in runs if _worker_of(run) == heart.id}
                self._release_forgotten(sorted(own - self._holds(own)) if own else [])
            self._sweep_at = monotonic() + min(heart.record.lease / 2, _SWEEP_AT_LEAST_EVERY)
        for worker_id in lost:
            with contextlib.suppress(RecordLocked):
                key = PREFIX + worker_id
                self._engine.change(partial(self._bury, worker_id), records=[key], wait=False)
        return min(heart.interval, _SWEEP_AT_LEAST_EVERY)

    def _is_lost(self, seen: float, lease: float, now: float) -> bool:
        since = self._heart.witness_since(now)
        if since is None:
            return False
        # A heartbeat from the future was written before the store's clock stepped back.
        return now - (since if seen > now + lease else max(seen, since)) > lease

    def _take_back(self, runs: list[RunKey]) -> None:
        def decide(change: Change, some: Sequence[RunKey]) -> int:
            taken = 0
            for job in _still_running(change, some):
                key = PREFIX + lifecycle.worker_of(job.row.token or "")
                owner = change.load(key, WorkerRecord)
                seen = owner.seen if owner else job.row.started_at or 0
                if self._is_lost(seen, (owner or self._heart.record).lease, change.now):
                    job.notes.losses += 1
                    job.notes.crashes += job.notes.on_trial
                    lifecycle.interrupt(change, job)  # in case the worker was only cut off
                    lifecycle.put_back(self._engine, change, job)
                    taken += 1
            return taken

        applied = self._engine.change_each(
            sorted(runs), decide, lambda run: run[:1], lambda run: [PREFIX + _worker_of(run)]
        )
        if taken := sum(applied.results):
            log.warning("Took back %d jobs from a worker that stopped reporting", taken)

    def _release_forgotten(self, runs: list[RunKey]) -> None:
        """Requeue jobs that this worker claimed but never got, as when the reply was lost."""

        def decide(change: Change, some: Sequence[RunKey]) -> list[str]:
            jobs = _still_running(change, some)
            for job in jobs:
                lifecycle.put_back(self._engine, change, job)
            return [f"job {job.row.id} was claimed, but no process held it" for job in jobs]

        for findings in self._engine.change_each(runs, decide, lambda run: run[:1]).results:
            report_repairs(self._engine, findings)

    def _bury(self, worker_id: str, change: Change) -> None:
        worker = change.load(PREFIX + worker_id, WorkerRecord)
        if worker and self._is_lost(worker.seen, worker.lease, change.now):
            change.store(PREFIX + worker_id, None)
            message = f"worker {worker_id} has not reported for {change.now - worker.seen:.0f} s"
            post_alert(change.tx, "worker_lost", worker.host, message)


def _worker_of(run: RunKey) -> str:
    return lifecycle.worker_of(run[1])


def _still_running(change: Change, runs: Sequence[RunKey]) -> list[Entry]:
    return [job for job_id, token in runs if (job := change.job(job_id)) and job.held_by(token)]

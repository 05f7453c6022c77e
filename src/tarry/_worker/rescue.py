"""Taking back the jobs of workers that have stopped reporting. Every worker does this."""

import logging
from functools import partial
from time import monotonic

from tarry._core.alerting import post_alert
from tarry._core.paging import job_pages
from tarry._jobs import lifecycle, workers
from tarry._jobs.change import Change
from tarry._jobs.engine import Engine
from tarry._jobs.workers import PREFIX, WorkerRecord
from tarry._stores.contract import JobFilter, JobRow, State
from tarry._worker.heartbeat import Heartbeat

log = logging.getLogger("tarry")


class Rescue:
    def __init__(self, engine: Engine, heart: Heartbeat) -> None:
        self._engine, self._heart = engine, heart
        self._sweep_at = 0.0

    def step(self) -> float:
        store, heart = self._engine.core.store, self._heart
        known = {worker.id: worker for worker in workers.registered(store)}
        now, doubted = store.now(), heart.doubted()
        lost = {w.id for w in known.values() if self._is_lost(w.seen, w.lease, now)} - {heart.id}
        # The sweep finds jobs whose worker has no record, or that were locked at its rescue.
        if lost or doubted or monotonic() >= self._sweep_at:

            def is_adrift(row: JobRow) -> bool:
                owner = lifecycle.worker_of(row.token or "")
                return row.token in doubted or owner in lost or owner not in known

            for page in job_pages(store, JobFilter(State.RUNNING), 1000):
                if rows := list(filter(is_adrift, page)):
                    self._take_back(rows, doubted)
            self._sweep_at = monotonic() + heart.record.lease / 2
        for worker_id in lost:
            self._engine.change(partial(self._bury, worker_id), records=[PREFIX + worker_id])
        return heart.interval

    def _is_lost(self, seen: float, lease: float, now: float) -> bool:
        since = self._heart.witness_since(now)
        return since is not None and now - max(seen, since) > lease

    def _take_back(self, rows: list[JobRow], doubted: set[str]) -> None:
        def decide(change: Change) -> int:
            taken = 0
            for row in rows:
                job, token = change.job(row.id), row.token or ""
                if job is None or not job.held_by(token):
                    continue
                if token not in doubted:
                    owner = change.load(PREFIX + lifecycle.worker_of(token), WorkerRecord)
                    seen = owner.seen if owner else job.row.started_at or 0
                    if not self._is_lost(seen, (owner or self._heart.record).lease, change.now):
                        continue
                    job.notes.losses += 1
                    job.notes.crashes += job.notes.on_trial
                    lifecycle.interrupt(change, job)  # in case the worker was only cut off
                    taken += 1
                lifecycle.put_back(self._engine, change, job)
            return taken

        owners = {PREFIX + lifecycle.worker_of(row.token or "") for row in rows}
        if taken := self._engine.change(decide, [r.id for r in rows], owners, skip_locked=True):
            log.warning("Took back %d jobs from a worker that stopped reporting", taken)

    def _bury(self, worker_id: str, change: Change) -> None:
        worker = change.load(PREFIX + worker_id, WorkerRecord)
        if worker and self._is_lost(worker.seen, worker.lease, change.now):
            change.store(PREFIX + worker_id, None)
            message = f"worker {worker_id} has not reported for {change.now - worker.seen:.0f} s"
            post_alert(change.tx, "worker_lost", worker.host, message)

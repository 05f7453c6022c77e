"""Concurrent async enqueues share one commit."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

from tarry._core.core import Core
from tarry._errors import StoreUnavailable
from tarry._forking import reset_after_fork
from tarry._stores.contract import JOBS_CHANNEL, NewJob, Store

_MOST_CALLERS = 256


def insert(store: Store, jobs: Sequence[NewJob]) -> None:
    if store.insert(jobs):
        return
    for notification in {job.queue if job.at is None and not job.delay else "" for job in jobs}:
        store.publish(JOBS_CHANNEL, notification)


class InsertBatcher:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[tuple[NewJob, Future[None], int]] = []  # and the job's partition
        self._flushing = False

    def submit(self, job: NewJob) -> Future[None]:
        future: Future[None] = Future()
        partition = self._core.store.partition_of(job.id)
        with self._lock:
            self._waiting.append((job, future, partition))
            if not self._flushing:
                self._core.offload.submit(self._flush)
                self._flushing = True
        return future

    def _flush(self) -> None:
        while True:
            with self._lock:
                self._flushing = bool(self._waiting)
                if not self._flushing:
                    return
                partition = self._waiting[0][2]
                group = self._take(_MOST_CALLERS, partition)
            try:
                insert(self._core.store, [job for job, _ in group])
            except Exception as error:
                if isinstance(error, StoreUnavailable):  # the rest have waited long enough too
                    with self._lock:
                        group += self._take(len(self._waiting), partition)
                for _, future in group:
                    future.set_exception(error)
            else:
                for _, future in group:
                    future.set_result(None)

    def _take(self, count: int, partition: int) -> list[tuple[NewJob, Future[None]]]:
        first, rest = self._waiting[:count], self._waiting[count:]
        self._waiting = [item for item in first if item[2] != partition] + rest
        taken = [(job, future) for job, future, own in first if own == partition]
        return [item for item in taken if item[1].set_running_or_notify_cancel()]

"""Storing the jobs of messages, and removing them again for `purge`."""

import threading
from collections.abc import Sequence
from functools import partial

from tarry._core.paging import job_pages
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state import bulk, lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobFilter, JobRow, NewJob, State
from tarry.contrib.celery import _internals, _writes
from tarry.contrib.celery._feature import is_celery_job
from tarry.contrib.celery._message import TaskMessage
from tarry.contrib.celery._outbox import Outbox

NOT_STARTED = (State.WAITING, State.SCHEDULED, State.READY)

_HEADER_JOBS, _HEADER_BYTES = 100, 1 << 20  # in one transaction


class _ChordHeader(threading.local):
    """The members of the chord that this thread is sending. They are stored in batches."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, group: str | None) -> None:
        self.group, self.bytes = group, 0
        self.engine: Engine | None = None
        self.jobs: list[NewJob] = []

    def add(self, engine: Engine, job: NewJob) -> None:
        if (
            engine is not self.engine
            or len(self.jobs) >= _HEADER_JOBS
            or self.bytes > _HEADER_BYTES
        ):
            self.flush()
        self.engine = engine
        self.jobs.append(job)
        self.bytes += len(job.payload)

    def flush(self) -> None:
        if self.engine and self.jobs:
            store(self.engine, self.jobs)
        self.jobs, self.bytes = [], 0


_header = _ChordHeader()


def begin_header(group: str) -> None:
    """A chord inside a header ends the batching of that header."""
    _header.flush()
    _header.begin(group)


def end_header(group: str) -> None:
    if _header.group == group:
        try:
            _header.flush()
        finally:
            _header.begin(None)


def send(engine: Engine, message: TaskMessage, job: NewJob) -> None:
    box = Outbox.on(engine)
    if box and box.takes(message, job, _internals.is_sending_callback()):
        return
    if _header.group is not None and message.headers.get("group") == _header.group:
        _header.add(engine, job)
    else:
        store(engine, [job])


def store(engine: Engine, jobs: Sequence[NewJob]) -> None:
    def decide(tx: JobTransaction) -> None:
        for job in jobs:
            _writes.add_job(tx, job)

    keys = [_writes.key_record(job) for job in jobs]
    transact = partial(engine.transact, records=keys, payloads=False)
    if len(jobs) == 1 and jobs[0].at is None:
        engine.optimistic.commit(decide, keys, transact)
    else:
        transact(decide)
    if engine.inline:
        engine.inline()


def remove(engine: Engine, rows: Sequence[JobRow]) -> int:
    """Delete those of the jobs that have not started. As in Celery, their results don't change."""

    def delete(tx: JobTransaction, job: LoadedJob) -> bool:
        if job.row.state not in NOT_STARTED:
            return False
        lifecycle.release_resources(engine, tx, job)
        lifecycle.remove(engine, tx, job)
        return True

    return bulk.change_rows(engine, rows, delete).changed if rows else 0


def purge(engine: Engine, queue: str) -> int:
    return sum(
        remove(engine, [row for row in page if is_celery_job(JobMetadata.load(row.metadata))])
        for state in NOT_STARTED
        for page in job_pages(engine.core.store, JobFilter(state, queue), bulk.PAGE)
    )

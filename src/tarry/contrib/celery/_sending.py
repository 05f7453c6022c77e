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
_MOST_OPEN_HEADERS = 1000  # more than Python's recursion limit lets chords nest


class _ChordHeader:
    """The members of a chord that is being sent. They are stored in batches."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._jobs: list[NewJob] = []
        self._bytes = 0

    def add(self, engine: Engine, job: NewJob) -> None:
        if len(self._jobs) >= _HEADER_JOBS or self._bytes > _HEADER_BYTES:
            self.flush()
        self._engine = engine
        self._jobs.append(job)
        self._bytes += len(job.payload)

    def flush(self) -> None:
        if self._engine and self._jobs:
            store(self._engine, self._jobs)
        self._jobs, self._bytes = [], 0


class _OpenHeaders(threading.local):
    def __init__(self) -> None:
        self.by_group: dict[str, _ChordHeader] = {}


_open = _OpenHeaders()


def begin_header(group: str) -> None:
    """If sending raises, the header is never ended, and its last members are never stored."""
    headers = _open.by_group
    headers.pop(group, None)
    headers[group] = _ChordHeader()
    if len(headers) > _MOST_OPEN_HEADERS:
        del headers[next(iter(headers))]


def end_header(group: str) -> None:
    if header := _open.by_group.pop(group, None):
        header.flush()


def send(engine: Engine, message: TaskMessage, job: NewJob) -> None:
    box = Outbox.on(engine)
    if box and box.takes(message, job, _internals.is_sending_callback()):
        return
    if header := _open.by_group.get(message.headers.get("group") or ""):
        header.add(engine, job)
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

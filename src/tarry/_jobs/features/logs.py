"""Storing a job's log lines, and deleting them with the job."""

from collections.abc import Mapping, Sequence

import msgspec

from tarry._jobs.model.job_log import CHUNK_BYTES, MAX_LOG_BYTES, LogChunk, StoredLog, size_of
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Store

_PREFIX = "log/"
_TAIL_BYTES = 2048  # the metadata is read by every claim and every listing

_decode_page = msgspec.msgpack.Decoder(list[LogChunk]).decode


def _page_key(job_id: str, number: int) -> str:
    return f"{_PREFIX}{job_id}/{number}"


def _page_keys(job_id: str, log: StoredLog | None) -> list[str]:
    numbers = range(log.first_page, log.first_page + len(log.page_sizes)) if log else ()
    return [_page_key(job_id, number) for number in numbers]


def add_to_tail(metadata: JobMetadata, token: str, chunks: Sequence[LogChunk]) -> bool:
    """Add the chunks that are not stored yet. Return False if the tail is then too long."""
    log = metadata.log = metadata.log or StoredLog()
    for chunk in chunks:
        expected = log.latest[1] + 1 if log.latest and log.latest[0] == token else 0
        if chunk.number >= expected:  # else the reply to an earlier write was lost
            log.tail.append(chunk)
            log.latest, log.is_cut = (token, chunk.number), log.is_cut or chunk.number > expected
    return size_of(log.tail) <= _TAIL_BYTES


def append(tx: JobTransaction, job: LoadedJob, token: str, chunks: Sequence[LogChunk]) -> None:
    tx.save(job)
    if add_to_tail(job.metadata, token, chunks) or (log := job.metadata.log) is None:
        return
    pages: list[list[LogChunk]] = [[]]
    for chunk in log.tail:
        if pages[-1] and size_of(pages[-1]) + len(chunk.data) > CHUNK_BYTES:
            pages.append([])
        pages[-1].append(chunk)
    for page in pages:
        number = log.first_page + len(log.page_sizes)
        tx.put(_page_key(job.row.id, number), msgspec.msgpack.encode(page))
        log.page_sizes.append(size_of(page))
    log.tail = []
    while sum(log.page_sizes) > MAX_LOG_BYTES - _TAIL_BYTES:
        tx.delete(_page_key(job.row.id, log.first_page))
        log.page_sizes, log.first_page, log.is_cut = log.page_sizes[1:], log.first_page + 1, True


def read(store: Store, job_id: str, log: StoredLog) -> list[LogChunk]:
    keys = _page_keys(job_id, log)
    pages = store.read(keys) if keys else {}
    return [chunk for key in keys if key in pages for chunk in _decode_page(pages[key])] + log.tail


class JobLogs(JobFeature):
    checked_records: Mapping[str, int] = {_PREFIX: 50}

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        for key in _page_keys(job.row.id, job.metadata.log):
            tx.delete(key)

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        """The first release drops a job's list of pages when it rewrites the job."""
        job = tx.job(job_id := key.split("/")[1])
        if tx.record(key) is None or (job and key in _page_keys(job_id, job.metadata.log)):
            return None
        tx.delete(key)
        return f"job {job_id} had left a page of its log behind"

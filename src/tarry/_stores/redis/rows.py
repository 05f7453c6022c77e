"""Jobs and records as bytes. lua/jobs.lua has the same layout."""

import math
import struct

from tarry._stores.contract import JobRow, NewJob, State

STATES = (
    State.WAITING, State.SCHEDULED, State.READY, State.RUNNING,
    State.SUCCEEDED, State.FAILED, State.CANCELLED,
)  # fmt: skip
STATE_CODES = {state: code for code, state in enumerate(STATES, 1)}

STAMP_BYTES = 13
VERSION_BYTES = 8
RECORD_HEAD_BYTES = 16

# The skipped bytes are the version and the sequence number, which only scripts set and read.
_FIXED = struct.Struct(">BI8x?i8xdddd")
_LENGTH = struct.Struct(">I")
_TIME = struct.Struct(">d")


def optional(value: str | bytes | None) -> bytes:
    if value is None:
        return b""
    return b":" + (value.encode() if isinstance(value, str) else value)


def _or_nan(moment: float | None) -> float:
    return math.nan if moment is None else moment


def _or_none(moment: float) -> float | None:
    return None if math.isnan(moment) else moment


def _texts(*texts: bytes) -> bytes:
    return b"".join([_LENGTH.pack(len(text)) + text for text in texts])


def encode_new(job: NewJob) -> bytes:
    fixed = _FIXED.pack(0, 0, False, job.priority, job.delay, _or_nan(job.at), math.nan, math.nan)
    group = f"{job.queue}\0{job.task}".encode()
    return fixed + _texts(group, b"", optional(job.owner), b"", job.notes, b"")


def encode(job: JobRow) -> bytes:
    fixed = _FIXED.pack(
        STATE_CODES[job.state], job.attempt, job.watched, job.priority,
        job.enqueued_at, job.due, _or_nan(job.started_at), _or_nan(job.finished_at),
    )  # fmt: skip
    return fixed + _texts(
        f"{job.queue}\0{job.task}".encode(),
        optional(job.token), optional(job.owner), optional(job.gate),
        job.notes, optional(job.result),
    )  # fmt: skip


def decode(job_id: str, head: bytes, payload: bytes | None) -> JobRow:
    code, attempt, watched, priority, enqueued, due, started, finished = _FIXED.unpack_from(head)
    texts, end = [], _FIXED.size
    while end < len(head):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(head, end)[0]
        texts.append(head[start:end])
    group, token, owner, gate, notes, result = texts
    queue, _, task = group.decode().partition("\0")
    return JobRow(
        job_id, task, queue, priority, owner[1:].decode() if owner else None, enqueued,
        payload or b"", STATES[code - 1], due, notes, watched,
        gate[1:].decode() if gate else None, attempt, token[1:].decode() if token else None,
        _or_none(started), _or_none(finished), result[1:] if result else None,
    )  # fmt: skip


def encode_record(version: bytes, value: bytes, expires: float | None) -> bytes:
    return version + _TIME.pack(_or_nan(expires)) + value


def record_expiry(record: bytes) -> float | None:
    return _or_none(_TIME.unpack_from(record, VERSION_BYTES)[0])


def last_millisecond(expires: float) -> int:
    """A key lives through the millisecond that it is given, and a record must never be late."""
    return max(1, math.floor(min(expires, 1e12) * 1000) - 1)

"""Jobs and records as bytes. lua/jobs.lua has the same layout."""

import math
import struct
from collections.abc import Iterable

from tarry._stores.common.marked_queues import pause_key, stored_name
from tarry._stores.contract import JobRow, NewJob, State

STATES = (
    State.WAITING, State.SCHEDULED, State.READY, State.RUNNING,
    State.SUCCEEDED, State.FAILED, State.CANCELLED,
)  # fmt: skip
STATE_CODES = {state: code for code, state in enumerate(STATES, 1)}

VERSION_BYTES = 8
RECORD_HEADER_BYTES = 16

# A header is the status followed by the details. Each part is these fields and then some texts.
_STATUS = struct.Struct(">BI?ddd")
_DETAILS = struct.Struct(">16xidd")  # only scripts set and read the sequence number and version
_PLAIN = _STATUS.pack(STATE_CODES[State.READY], 0, False, math.nan, math.nan, math.nan)
_LENGTH = struct.Struct(">I")
_TIME = struct.Struct(">d")


def optional(value: str | bytes | None) -> bytes:
    """Encode a text that may be absent."""
    if value is None:
        return b""
    return b":" + (value.encode() if isinstance(value, str) else value)


def _or_nan(moment: float | None) -> float:
    return math.nan if moment is None else moment


def _or_none(moment: float) -> float | None:
    return None if math.isnan(moment) else moment


def _texts(*texts: bytes) -> bytes:
    return b"".join([_LENGTH.pack(len(text)) + text for text in texts])


def _read_texts(header: bytes, end: int, count: int) -> tuple[list[bytes], int]:
    texts = []
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(header, end)[0]
        texts.append(header[start:end])
    return texts, end


def _text(field: bytes) -> str | None:
    return field[1:].decode() if field else None


def _group(queue: str, min_format: int, task: str) -> bytes:
    return f"{stored_name(queue, min_format)}\0{task}".encode()


def pause_records(jobs: Iterable[NewJob | JobRow]) -> list[str | bytes]:
    """The key and the record that each marked queue needs. See common/marked_queues.py."""
    flat: list[str | bytes] = []
    for queue, min_format in {(job.queue, job.min_format) for job in jobs if job.min_format > 1}:
        record = encode_record(bytes(VERSION_BYTES), queue.encode(), None)
        flat += pause_key(stored_name(queue, min_format)), record
    return flat


def encode_new(
    task: str, queue: str, priority: int, owner: str | None, metadata: bytes, delay: float,
    at: float | None, min_format: int,
) -> bytes:  # fmt: skip
    """The header of a new job, as lua/insert.lua reads it."""
    return (
        _PLAIN
        + _texts(_group(queue, min_format, task), b"", metadata, b"")
        + _DETAILS.pack(priority, delay, _or_nan(at))
        + _texts(optional(owner), b"")
    )


def encode_ready(job: NewJob) -> tuple[str | bytes | int, ...]:
    """The arguments of lua/insert_one.lua, which adds the sequence number and the times."""
    group, owner = _group(job.queue, 1, job.task), optional(job.owner)
    status = _PLAIN + _texts(group, b"", job.metadata, b"")
    before_times, after_times = _DETAILS.pack(job.priority, 0, 0)[8:-16], _texts(owner, b"")
    return (
        job.id, job.payload, status, before_times, after_times,
        job.queue, group, -job.priority, owner,
    )  # fmt: skip


def encode(job: JobRow) -> bytes:
    times = _or_nan(job.started_at), _or_nan(job.finished_at), math.nan
    group = _group(job.queue, job.min_format, job.task)
    return (
        _STATUS.pack(STATE_CODES[job.state], job.attempt, job.needs_hooks, *times)
        + _texts(group, optional(job.token), job.metadata, optional(job.result))
        + _DETAILS.pack(job.priority, job.enqueued_at, job.due)
        + _texts(optional(job.owner), optional(job.wait_queue))
    )


def state_of(header: bytes) -> State:
    return STATES[header[0] - 1]


def decode(job_id: str, header: bytes, payload: bytes | None) -> JobRow:
    """The job with its stored queue name. `QueueNames.decode_job` gives the real one."""
    code, attempt, needs_hooks, started, finished, prune_at = _STATUS.unpack_from(header)
    (group, token, metadata, result), end = _read_texts(header, _STATUS.size, 4)
    priority, enqueued, due = _DETAILS.unpack_from(header, end)
    owner, wait_queue = _read_texts(header, end + _DETAILS.size, 2)[0]
    queue, _, task = group.decode().partition("\0")
    return JobRow(
        job_id, task, queue, priority, _text(owner), enqueued, payload or b"", STATES[code - 1],
        due if math.isnan(prune_at) else prune_at, metadata, needs_hooks, _text(wait_queue),
        attempt, _text(token), _or_none(started), _or_none(finished),
        result[1:] if result else None,
    )  # fmt: skip


def encode_record(version: bytes, value: bytes, expires: float | None) -> bytes:
    return version + _TIME.pack(_or_nan(expires)) + value


def record_expiry(record: bytes) -> float | None:
    return _or_none(_TIME.unpack_from(record, VERSION_BYTES)[0])


def last_millisecond(expires: float) -> int:
    """The expiry for PXAT. A key still exists in that millisecond, so it is one earlier."""
    return max(1, math.floor(min(expires, 1e12) * 1000) - 1)

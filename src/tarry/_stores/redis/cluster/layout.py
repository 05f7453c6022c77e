"""Where things are. All of this is stored format, and must not change."""

import itertools
import re
from binascii import crc_hqx
from zlib import crc32

_SLOTS = 16384
COPIES = 3
# A worker needs these whichever primary is down: pauses, changed limits, and signs of life.
REPLICATED = ("alert-handlers/", "limit/", "paused/", "schedule-release/", "worker/")

_ID = re.compile(r"[0-9a-f]{8}-(?:[0-9a-f]{4}-){3}")  # the start of a UUID
_DIGEST_LENGTH = 32


def prefixes(namespace: str, partitions: int) -> list[bytes]:
    """The key prefixes of the partitions, and then of the copies of replicated records."""
    parts = [_prefix(namespace, n, partitions, f"{partitions}.{n}") for n in range(partitions)]
    return parts + [_prefix(namespace, n, COPIES, f"{partitions}.copy{n}") for n in range(COPIES)]


def _prefix(namespace: str, place: int, count: int, name: str) -> bytes:
    """Spread evenly over the slots, so that primaries with equal ranges get equal shares."""
    middle, margin = (place + 0.5) * _SLOTS / count, _SLOTS / count / 16
    tags = (f"{namespace}.{place}.{number}" for number in itertools.count())
    tag = next(t for t in tags if abs(crc_hqx(t.encode(), 0) % _SLOTS - middle) <= margin)
    return f"tarry:{{{tag}}}:{name}:".encode()


def of_job(job_id: str, partitions: int) -> int:
    """The ids of one `enqueue_many` have the same start, so its jobs are stored together."""
    return crc32(job_id[:24].encode()) % partitions


def of_prefix(prefix: str, partitions: int) -> int | None:
    """The partition of every record under this prefix, if they must all be in one."""
    named = _ID.search(prefix)
    return of_job(named[0], partitions) if named else None


def of_record(key: str, partitions: int) -> int:
    """A record that names a job, a batch or a file is stored with it.

    Others go by their last part, if that can be a digest. So a cached value is with its lease.
    """
    if (partition := of_prefix(key, partitions)) is not None:
        return partition
    last = key.rpartition("/")[2]
    return crc32((last if len(last) == _DIGEST_LENGTH else key).encode()) % partitions

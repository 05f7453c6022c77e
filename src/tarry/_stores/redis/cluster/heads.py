"""The first jobs of queues and wait queues, over all partitions. Nothing is locked."""

import heapq
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tarry._stores.common.marked_queues import claimable_names
from tarry._stores.contract import ClaimRequest
from tarry._stores.partial_outage import partial_lists
from tarry._stores.redis import scripts
from tarry._stores.redis.cluster.partitions import Partitions
from tarry._stores.redis.scripts import Argument, counted

_SAMPLES = 32  # of each partition's queue. A claim of up to this many jobs is in exact order.
_ORDER = struct.Struct(">dd")  # the start of an entry: the due time and the sequence number
_MAX_INT = 2**31 - 1


class Head(NamedTuple):
    """A job in a line. These sort in the order of the line."""

    score: float
    due: float
    id: str
    partition: int = -1
    jobs: int = 1  # that it stands for: itself, and those that follow it in its partition


def _read(
    partitions: Partitions, lines: Sequence[tuple[list[str], int]], most: int, locks: Iterable[str]
) -> list[Iterator[Head]]:
    """Each line is its keys, and how many jobs to look at."""
    if not lines:
        return []
    arguments: list[Argument] = [*counted([*locks]), most]
    for keys, count in lines:
        arguments += *counted(keys), min(count, _MAX_INT)
    found: list[list[Iterator[Head]]] = [[] for _ in lines]
    with partial_lists():
        replies = partitions.ask_all(lambda one: one.client.run_script(scripts.HEADS, *arguments))
    for partition, reply in replies.items():
        for line, flat, size, step in reply:
            found[line].append(_decode(partition, flat, size, step))
    return [lists[0] if len(lists) == 1 else heapq.merge(*lists) for lists in found]


def _decode(partition: int, flat: list[bytes], size: int, step: int) -> Iterator[Head]:
    for entry, score, rank in zip(flat[::2], flat[1::2], range(0, size, step), strict=True):
        due, job_id = _ORDER.unpack_from(entry)[0], entry[_ORDER.size :].decode()
        yield Head(float(score), due, job_id, partition, min(step, size - rank))


def of_wait_queues(partitions: Partitions, counts: Mapping[str, int]) -> dict[str, Iterator[Head]]:
    """It waits for each prepared transaction that adds a job to one of them."""
    lines = [([f"gate:{name}"], count) for name, count in counts.items()]
    return dict(zip(counts, _read(partitions, lines, _MAX_INT, counts), strict=True))


def of_queues(partitions: Partitions, requests: Sequence[ClaimRequest]) -> list[list[Head]]:
    """For each request, the heads that stand for its first `limit` jobs."""
    lines = [
        ([f"queue:{name}" for name in claimable_names(r.queue, r.max_format)], r.limit)
        for r in requests
    ]
    merged = _read(partitions, lines, _SAMPLES, ())
    return [list(_first(heads, r.limit)) for r, heads in zip(requests, merged, strict=True)]


def _first(heads: Iterator[Head], limit: int) -> Iterator[Head]:
    while limit > 0 and (head := next(heads, None)):
        yield head._replace(jobs=min(head.jobs, limit))
        limit -= head.jobs

"""What a transaction has read from one slot, and the arguments that commit its writes there."""

import contextlib
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from tarry._errors import StoreUnavailable
from tarry._stores.common import marked_queues
from tarry._stores.contract import Ending, JobRow, Transaction
from tarry._stores.redis import memory, rows, scripts
from tarry._stores.redis.client import RedisClient
from tarry._stores.redis.queue_names import QueueNames
from tarry._stores.redis.scripts import Argument, counted
from tarry._stores.redis.transaction import CommitAttempt, Reads

_shared_fields = attrgetter("token", "result", "keep", "metadata")
_header_fields = attrgetter(*(f for f in JobRow.__struct_fields__ if f not in ("id", "payload")))


class SlotSnapshot:
    """Jobs and records as they were at one moment."""

    def __init__(self, client: RedisClient, names: QueueNames) -> None:
        self.client, self._names = client, names
        self.now = 0.0
        self.revisions: dict[str, bytes | None] = {}
        self.headers: dict[str, bytes | None] = {}
        self.payloads: dict[str, bytes | None] = {}
        self.records: dict[str, bytes | None] = {}
        self._waiters: list[str] = []
        self._empty_queues: set[str] = set()

    @staticmethod
    def load(client: RedisClient, names: QueueNames, reads: Reads) -> "SlotSnapshot":
        snapshot = SlotSnapshot(client, names)
        snapshot.add(reads)
        return snapshot

    def add(self, reads: Reads) -> None:
        """Read these too. They must not have been read before."""
        queues, waiters = reads.finishing.queues, reads.finishing.waiters
        stored = [(q, name) for q in queues for name in marked_queues.claimable_names(q)]
        keys = list(dict.fromkeys([*reads.keys, *queues.values()]))
        lists = counted(reads.ids, keys, waiters, waiters.values(), [name for _, name in stored])
        loaded = self.client.run_script(
            scripts.LOAD, *lists, int(reads.payloads), since=reads.since
        )
        now, headers, revisions, payloads, records, waiting, have_jobs = loaded
        self.now = float(now)
        self._waiters = [job_id.decode() for job_id in waiting]
        ids = reads.ids + self._waiters
        self.revisions.update(zip(ids, revisions, strict=True))
        self.headers.update(zip(ids, headers, strict=True))
        self.payloads.update(zip(ids, payloads or [b""] * len(ids), strict=True))
        self.records.update(zip(keys, records, strict=True))
        self._empty_queues = {queue for queue, key in queues.items() if not self.records[key]}
        self._empty_queues -= {q for (q, _), has in zip(stored, have_jobs, strict=True) if has}

    def job(self, job_id: str) -> JobRow | None:
        header = self.headers[job_id]
        return self._names.decode_job(job_id, header, self.payloads[job_id]) if header else None

    def begin(self) -> Transaction:
        decode = self._names.decode_job
        tx = Transaction(
            self.now,
            {i: decode(i, raw, self.payloads[i]) for i, raw in self.headers.items() if raw},
            {key: raw[rows.RECORD_HEADER_BYTES :] for key, raw in self.records.items() if raw},
        )
        tx.waiters = [tx.jobs[job_id] for job_id in self._waiters if job_id in tx.jobs]
        tx.empty_queues = self._empty_queues
        return tx

    def is_consistent(self) -> bool:
        return True

    def is_current(self) -> bool:
        """Whether nothing that it holds has changed."""
        reads = Reads([*self.headers], [*self.records], False)
        again = SlotSnapshot.load(self.client, self._names, reads)
        return (again.revisions, again.records) == (self.revisions, self.records)

    def arguments(self, tx: Transaction, attempt: CommitAttempt) -> list[Argument]:
        """The transaction, as lua/plan_commit.lua reads it."""
        revisions = [revision or b"" for revision in self.revisions.values()]
        versions = [(raw or b"")[: rows.VERSION_BYTES] for raw in self.records.values()]
        return [
            attempt.version, attempt.began, attempt.reserve_for,
            *memory.cache_limit(tx, self.records),
            *counted(attempt.reserved, self.headers, revisions, self.records, versions),
            *_endings(attempt.endings), *_writes(self, tx, attempt.version),
        ]  # fmt: skip

    def commit(self, tx: Transaction, attempt: CommitAttempt) -> Any:
        script = scripts.COMMIT_NEW_WORK if memory.is_new_work(tx, self.headers) else scripts.COMMIT
        return self.client.run_script(script, "", 0, *self.arguments(tx, attempt))

    def release(self, attempt: CommitAttempt) -> None:
        nothing = CommitAttempt(attempt.version, [], attempt.reserved)
        with contextlib.suppress(StoreUnavailable):  # then they expire
            SlotSnapshot(self.client, self._names).commit(Transaction(0, {}, {}), nothing)


def _endings(endings: Sequence[Ending]) -> list[Argument]:
    """The endings, in the order in which lua/endings.lua reads them."""
    arguments = counted([ending.id for ending in endings], [ending.expected for ending in endings])
    for (token, result, keep, metadata), run in groupby(endings, _shared_fields):
        texts = rows.optional(token), rows.optional(result)
        arguments += *texts, float(keep), rows.optional(metadata), len(list(run))
    return arguments


def _writes(snapshot: SlotSnapshot, tx: Transaction, version: bytes) -> list[Argument]:
    """The writes of `tx`, in the order in which lua/plan_commit.lua reads them."""
    # A stored job that is added again is deleted first.
    jobs = {i: (b"", b"") for i in (*tx.removed, *tx.added) if snapshot.headers.get(i)}
    for job_id, job in tx.saved.items():
        same = job.payload == snapshot.payloads[job_id]
        jobs[job_id] = rows.encode(job), rows.optional(None if same else job.payload)
    records: dict[str, tuple[bytes, Argument]] = dict.fromkeys(tx.deletes, (b"", b""))
    for key, (value, expires) in tx.puts.items():
        expiry = b"" if expires is None else rows.last_millisecond(expires)
        records[key] = rows.encode_record(version, value, expires), expiry
    added = [job for job_id, job in tx.added.items() if job_id in tx.jobs]
    arguments = counted(
        jobs, [header for header, _ in jobs.values()], [payload for _, payload in jobs.values()],
        records, [raw for raw, _ in records.values()], [when for _, when in records.values()],
        tx.unblocks, [min(count, 2**31 - 1) for count in tx.unblocks.values()],
        [job.id for job in added], [job.payload for job in added],
        rows.pause_records([*added, *tx.saved.values()]),
    )  # fmt: skip
    for _, run in groupby(added, _header_fields):
        first, *others = run
        arguments += rows.encode(first), 1 + len(others)
    return arguments

"""`transact`: load, decide, and commit if nothing has changed. Otherwise start again."""

import contextlib
import os
import threading
import time
from collections.abc import Collection, Sequence
from itertools import groupby
from operator import attrgetter

from tarry._errors import StoreUnavailable
from tarry._stores.common import marked_queues
from tarry._stores.contract import Decide, Ending, Finishing, JobRow, T, Transaction
from tarry._stores.redis import memory, rows, scripts
from tarry._stores.redis.client import RedisClient
from tarry._stores.redis.hot_keys import HotKeys
from tarry._stores.redis.queue_names import QueueNames
from tarry._stores.redis.scripts import Argument, counted
from tarry._stores.timeouts import call_timeout

_shared_fields = attrgetter("token", "result", "keep", "metadata")
_header_fields = attrgetter(*(f for f in JobRow.__struct_fields__ if f not in ("id", "payload")))


class _ReadSet:
    """Jobs and records as they were at one moment."""

    def __init__(
        self,
        client: RedisClient,
        ids: list[str],
        keys: list[str],
        finishing: Finishing,
        since: float | None = None,
        with_payloads: bool = True,
    ) -> None:
        queues, waiters = finishing.queues, finishing.waiters
        stored = [(q, name) for q in queues for name in marked_queues.claimable_names(q)]
        keys = list(dict.fromkeys([*keys, *queues.values()]))
        lists = counted(ids, keys, waiters, waiters.values(), [name for _, name in stored])
        loaded = client.run_script(scripts.LOAD, *lists, int(with_payloads), since=since)
        now, headers, revisions, payloads, records, waiting, have_jobs = loaded
        self.now = float(now)
        self.waiters = [job_id.decode() for job_id in waiting]
        ids = ids + self.waiters
        self.revisions: dict[str, bytes | None] = dict(zip(ids, revisions, strict=True))
        self.headers: dict[str, bytes | None] = dict(zip(ids, headers, strict=True))
        self.payloads: dict[str, bytes | None] = dict(
            zip(ids, payloads or [b""] * len(ids), strict=True)
        )
        self.records: dict[str, bytes | None] = dict(zip(keys, records, strict=True))
        self.empty_queues = {queue for queue, key in queues.items() if not self.records[key]}
        self.empty_queues -= {q for (q, _), has in zip(stored, have_jobs, strict=True) if has}

    def begin(self, names: QueueNames) -> Transaction:
        tx = Transaction(
            self.now,
            {
                i: names.decode_job(i, raw, self.payloads[i])
                for i, raw in self.headers.items()
                if raw
            },
            {key: raw[rows.RECORD_HEADER_BYTES :] for key, raw in self.records.items() if raw},
        )
        tx.waiters = [tx.jobs[job_id] for job_id in self.waiters if job_id in tx.jobs]
        tx.empty_queues = self.empty_queues
        return tx

    def expected_versions(self) -> list[Argument]:
        revisions = [revision or b"" for revision in self.revisions.values()]
        versions = [(raw or b"")[: rows.VERSION_BYTES] for raw in self.records.values()]
        return counted(self.headers, revisions, self.records, versions)


class Transactor:
    def __init__(self, client: RedisClient, names: QueueNames) -> None:
        self._client = client
        self._names = names
        self._hot_keys = HotKeys()

    def read(self, jobs: Collection[str], payloads: bool) -> Transaction:
        snapshot = _ReadSet(self._client, list(jobs), [], Finishing([]), with_payloads=payloads)
        return snapshot.begin(self._names)

    def run(
        self,
        decide: Decide[T],
        jobs: Collection[str],
        records: Collection[str],
        finishing: Finishing,
        payloads: bool,
    ) -> T:
        client = self._client
        endings = finishing.endings  # taken to hold, until a commit refuses some
        ids, keys = list(dict.fromkeys(jobs)), list(dict.fromkeys(records))
        version, arrived = os.urandom(rows.VERSION_BYTES), time.monotonic()
        reserved: list[str] = []
        began, conflicts = 0.0, 0
        hot_key, queued = self._hot_keys.find(ids, keys), False
        with contextlib.ExitStack() as cleanup:
            while True:
                if hot_key and not queued:
                    self._wait(cleanup.enter_context(self._hot_keys.queue_for(hot_key)), arrived)
                    queued = True
                started = time.monotonic()
                snapshot = _ReadSet(client, ids, keys, finishing, arrived, payloads)
                began = began or snapshot.now - (started - arrived)  # on the server's clock
                tx = snapshot.begin(self._names)
                tx.finished = {ending.id for ending in endings}
                result = decide(tx)
                changes_jobs = endings or tx.added or tx.saved or tx.removed or tx.unblocks
                if not (changes_jobs or tx.puts or tx.deletes):
                    if reserved:
                        self._release(version, reserved)
                    return result
                # A reservation lasts only a few attempts, because its holder may die.
                reserve_for = min(2.0, 0.05 + 4 * (time.monotonic() - started)) if conflicts else 0
                is_new_work = memory.is_new_work(tx, snapshot.headers)
                outcome, *conflict = client.run_script(
                    scripts.COMMIT_NEW_WORK if is_new_work else scripts.COMMIT,
                    version, began, reserve_for, *memory.cache_limit(tx, snapshot.records),
                    *counted(reserved), *snapshot.expected_versions(),
                    *_endings(endings), *_writes(snapshot, tx, version),
                )  # fmt: skip
                if outcome == b"done":
                    return result
                if outcome == b"full":
                    raise StoreUnavailable(
                        f"{client.description} is nearly out of memory, and keeps the rest for "
                        "jobs: cache less, or raise maxmemory"
                    )
                if outcome == b"refused":
                    refused = {job_id.decode() for job_id in conflict[0]}
                    endings = [ending for ending in endings if ending.id not in refused]
                    continue
                hot_key, conflicts = conflict[0].decode(), conflicts + 1
                if reserve_for and hot_key not in reserved:
                    reserved.append(conflict[0].decode())
                if outcome == b"reserved":
                    time.sleep(min(0.0002 * conflicts, 0.01))

    def _wait(self, is_first: threading.Event, arrived: float) -> None:
        """Wait for the threads that came earlier. Stop waiting if the server is silent."""
        timeout = call_timeout(self._client.timeout)
        while not is_first.wait(timeout / 8):
            if time.monotonic() - self._client.last_answer(arrived) >= timeout / 4:
                return

    def _release(self, version: bytes, reserved: list[str]) -> None:
        """Commit nothing, which ends the reservations. If this fails, they expire."""
        empty_lists: list[list[Argument]] = [[]] * 17
        with contextlib.suppress(StoreUnavailable):
            self._client.run_script(
                scripts.COMMIT, version, 0, 0, 0, 0, *counted(reserved, *empty_lists)
            )


def _endings(endings: Sequence[Ending]) -> list[Argument]:
    """The endings, in the order in which lua/endings.lua reads them."""
    arguments = counted([ending.id for ending in endings], [ending.expected for ending in endings])
    for (token, result, keep, metadata), run in groupby(endings, _shared_fields):
        texts = rows.optional(token), rows.optional(result)
        arguments += *texts, float(keep), rows.optional(metadata), len(list(run))
    return arguments


def _writes(snapshot: _ReadSet, tx: Transaction, version: bytes) -> list[Argument]:
    """The writes of `tx`, in the order in which lua/commit.lua reads them."""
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

"""`transact`: load, decide, and commit if nothing has changed. Otherwise start again."""

import contextlib
import os
import threading
import time
from collections.abc import Collection
from itertools import groupby

from tarry._errors import StoreUnavailable
from tarry._stores.contract import Decide, T, Transaction
from tarry._stores.redis import memory, rows, scripts
from tarry._stores.redis.client import RedisClient
from tarry._stores.redis.hot_keys import HotKeys
from tarry._stores.redis.queue_names import QueueNames
from tarry._stores.redis.scripts import Argument, counted
from tarry._stores.timeouts import call_timeout


class _ReadSet:
    """Jobs and records as they were at one moment."""

    def __init__(
        self, client: RedisClient, ids: list[str], keys: list[str], since: float | None = None
    ) -> None:
        loaded = client.run_script(scripts.LOAD, *counted(ids, keys), since=since)
        now, headers, self.revisions, payloads, records = loaded
        self.now = float(now)
        self.headers: dict[str, bytes | None] = dict(zip(ids, headers, strict=True))
        self.payloads: dict[str, bytes | None] = dict(zip(ids, payloads, strict=True))
        self.records: dict[str, bytes | None] = dict(zip(keys, records, strict=True))

    def begin(self, names: QueueNames) -> Transaction:
        return Transaction(
            self.now,
            {
                i: names.decode_job(i, raw, self.payloads[i])
                for i, raw in self.headers.items()
                if raw
            },
            {key: raw[rows.RECORD_HEADER_BYTES :] for key, raw in self.records.items() if raw},
        )

    def expected_versions(self) -> list[Argument]:
        revisions = [revision or b"" for revision in self.revisions]
        versions = [(raw or b"")[: rows.VERSION_BYTES] for raw in self.records.values()]
        return counted(self.headers, revisions, self.records, versions)


class Transactor:
    def __init__(self, client: RedisClient, names: QueueNames) -> None:
        self._client = client
        self._names = names
        self._hot_keys = HotKeys()

    def read(self, jobs: Collection[str]) -> Transaction:
        return _ReadSet(self._client, list(jobs), []).begin(self._names)

    def run(self, decide: Decide[T], jobs: Collection[str], records: Collection[str]) -> T:
        client = self._client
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
                snapshot = _ReadSet(client, ids, keys, arrived)
                began = began or snapshot.now - (started - arrived)  # on the server's clock
                result = decide(tx := snapshot.begin(self._names))
                if not (tx.added or tx.saved or tx.removed or tx.puts or tx.deletes or tx.unblocks):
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
                    *_writes(snapshot, tx, version),
                )  # fmt: skip
                if outcome == b"done":
                    return result
                if outcome == b"full":
                    raise StoreUnavailable(
                        f"{client.description} is nearly out of memory, and keeps the rest for "
                        "jobs: cache less, or raise maxmemory"
                    )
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
        empty_lists: list[list[Argument]] = [[]] * 15
        with contextlib.suppress(StoreUnavailable):
            self._client.run_script(
                scripts.COMMIT, version, 0, 0, 0, 0, *counted(reserved, *empty_lists)
            )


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
        [job.id for job in added], [job.payload for job in added], rows.pause_records(added),
    )  # fmt: skip
    for header, run in groupby(map(rows.encode, added)):
        arguments += header, len(list(run))
    return arguments

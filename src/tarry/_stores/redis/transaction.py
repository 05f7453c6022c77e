"""`transact`: load, decide, and commit if nothing has changed, or else start again."""

import contextlib
import os
import time
from collections.abc import Collection

from tarry._errors import StoreUnavailable
from tarry._stores.contract import Decide, T, Transaction
from tarry._stores.redis import rows, scripts
from tarry._stores.redis.pool import Pool
from tarry._stores.redis.scripts import Argument, counted
from tarry._stores.redis.turns import Turns

# A record within both of these is taken for a lease or a heartbeat, which a full server needs.
_LEASE_BYTES = 4096
_LEASE_SECONDS = 300.0
_UPKEEP_BYTES = 65536  # of lasting records, that one transaction may add to a full server


class Snapshot:
    """Jobs and records as of one moment."""

    def __init__(
        self, pool: Pool, ids: list[str], keys: list[str], since: float | None = None
    ) -> None:
        loaded = pool.run(scripts.LOAD, *counted(ids, keys), since=since)
        now, heads, self.stamps, payloads, records = loaded
        self.now = float(now)
        self.heads: dict[str, bytes | None] = dict(zip(ids, heads, strict=True))
        self.payloads: dict[str, bytes | None] = dict(zip(ids, payloads, strict=True))
        self.records: dict[str, bytes | None] = dict(zip(keys, records, strict=True))

    def begin(self) -> Transaction:
        return Transaction(
            self.now,
            {i: rows.decode(i, head, self.payloads[i]) for i, head in self.heads.items() if head},
            {key: raw[rows.RECORD_HEAD_BYTES :] for key, raw in self.records.items() if raw},
        )

    def expectations(self) -> list[Argument]:
        stamps = [stamp or b"" for stamp in self.stamps]
        versions = [(raw or b"")[: rows.VERSION_BYTES] for raw in self.records.values()]
        return counted(self.heads, stamps, self.records, versions)


def transact(
    pool: Pool, turns: Turns, decide: Decide[T], jobs: Collection[str], records: Collection[str]
) -> T:
    ids, keys = list(dict.fromkeys(jobs)), list(dict.fromkeys(records))
    version, arrived = os.urandom(rows.VERSION_BYTES), time.monotonic()
    contested: list[str] = []
    began, losses = 0.0, 0
    hot, lined_up = turns.hot(ids, keys), False
    with contextlib.ExitStack() as cleanup:
        while True:
            if hot and not lined_up:
                turn, leave = turns.join(hot)
                cleanup.callback(leave)
                lined_up = True
                while not turn.wait(pool.timeout / 8) and pool.silence(arrived) < pool.timeout / 4:
                    pass
            started = time.monotonic()
            snapshot = Snapshot(pool, ids, keys, arrived)
            began = began or snapshot.now - (started - arrived)
            result = decide(tx := snapshot.begin())
            if not (tx.added or tx.saved or tx.removed or tx.puts or tx.deletes or tx.wakes):
                if contested:
                    _release(pool, version, contested)
                return result
            # A reservation that its holder never ends delays others, so it lasts a few rounds only.
            patience = min(2.0, 0.05 + 4 * (time.monotonic() - started)) if losses else 0.0
            outcome, *obstacle = pool.run(
                scripts.COMMIT_GROWING if _grows(snapshot, tx) else scripts.COMMIT,
                version, began, patience, _share(tx), *counted(contested),
                *snapshot.expectations(), *_writes(snapshot, tx, version),
            )  # fmt: skip
            if outcome == b"done":
                return result
            if outcome == b"full":
                raise StoreUnavailable(
                    f"{pool.description} is nearly out of memory, and keeps the rest for jobs: "
                    "cache less, or raise maxmemory"
                )
            hot, losses = obstacle[0].decode(), losses + 1
            if patience and hot not in contested:
                contested.append(obstacle[0].decode())
            if outcome == b"early":
                time.sleep(min(0.0002 * losses, 0.01))


def _release(pool: Pool, version: bytes, contested: list[str]) -> None:
    """Commit nothing, which ends the reservations. They lapse by themselves if this fails."""
    with contextlib.suppress(StoreUnavailable):
        pool.run(scripts.COMMIT, version, 0, 0, "", *counted(contested, *[()] * 12))


def _advances_jobs(tx: Transaction) -> bool:
    return bool(tx.saved or tx.removed or tx.wakes)


def _grows(snapshot: Snapshot, tx: Transaction) -> bool:
    """Whether a server that is out of memory should refuse this, as it does an insert."""
    if _advances_jobs(tx):
        return False
    growth = sum(
        len(value) - len(snapshot.records.get(key) or b"")
        for key, (value, expires) in tx.puts.items()
        if expires is None
    )
    return bool(tx.added) or growth > _UPKEEP_BYTES


def _share(tx: Transaction) -> str:
    """Which share of the server's memory `tx` must fit in, if it only puts expiring records."""
    expiring = [(len(value), when) for value, when in tx.puts.values() if when is not None]
    if not expiring or len(expiring) < len(tx.puts) or tx.jobs or _advances_jobs(tx):
        return ""
    brief = all(size <= _LEASE_BYTES and when <= tx.now + _LEASE_SECONDS for size, when in expiring)
    return "lease" if brief else "cache"


def _writes(snapshot: Snapshot, tx: Transaction, version: bytes) -> list[Argument]:
    jobs = dict.fromkeys(tx.removed, (b"", b""))
    for job_id, job in (tx.saved | tx.added).items():
        if job_id in tx.jobs:
            same = job_id not in tx.added and job.payload == snapshot.payloads.get(job_id)
            jobs[job_id] = rows.encode(job), rows.optional(None if same else job.payload)
    records: dict[str, tuple[bytes, Argument]] = dict.fromkeys(tx.deletes, (b"", b""))
    for key, (value, expires) in tx.puts.items():
        deadline = b"" if expires is None else rows.last_millisecond(expires)
        records[key] = rows.encode_record(version, value, expires), deadline
    return counted(
        jobs, [head for head, _ in jobs.values()], [payload for _, payload in jobs.values()],
        records, [raw for raw, _ in records.values()], [when for _, when in records.values()],
        tx.wakes, [min(count, 2**31 - 1) for count in tx.wakes.values()],
    )  # fmt: skip

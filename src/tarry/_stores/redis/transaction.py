"""`transact`: load, decide, and commit if nothing has changed. Otherwise start again."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tarry._errors import StoreUnavailable
from tarry._stores.contract import Decide, Ending, Finishing, T, Transaction
from tarry._stores.redis import rows
from tarry._stores.redis.client import RedisClient
from tarry._stores.redis.hot_keys import HotKeys
from tarry._stores.timeouts import call_timeout

_NO_FINISHING = Finishing([])


class Reads(NamedTuple):
    ids: list[str]
    keys: list[str]
    payloads: bool
    finishing: Finishing = _NO_FINISHING
    since: float | None = None  # when the caller began to wait

    @staticmethod
    def of(
        jobs: Collection[str], records: Collection[str], payloads: bool, finishing: Finishing | None
    ) -> "Reads":
        ids, keys = list(dict.fromkeys(jobs)), list(dict.fromkeys(records))
        return Reads(ids, keys, payloads, finishing or _NO_FINISHING, time.monotonic())


@dataclass
class CommitAttempt:
    """What a commit needs besides the writes. lua/plan_commit.lua explains reservations."""

    version: bytes
    endings: list[Ending]  # taken to hold, until a commit refuses some
    reserved: list[str] = field(default_factory=list)
    began: float = 0  # on the server's clock
    reserve_for: float = 0


class ReadSet(Protocol):
    now: float

    def begin(self) -> Transaction: ...

    def is_consistent(self) -> bool:
        """Whether all that was read existed at one moment. A commit checks that too."""

    def commit(self, tx: Transaction, attempt: CommitAttempt) -> Any:
        """Return the reply of lua/commit.lua."""

    def release(self, attempt: CommitAttempt) -> None:
        """End the attempt's reservations."""


class Transactor:
    def __init__(self, client: RedisClient, load: Callable[[Reads], ReadSet]) -> None:
        self._client, self._load = client, load
        self._hot_keys = HotKeys()

    def run(self, decide: Decide[T], reads: Reads) -> T:
        attempt = CommitAttempt(os.urandom(rows.VERSION_BYTES), reads.finishing.endings)
        arrived, conflicts = reads.since or 0, 0
        hot_key, queued = self._hot_keys.find(reads.ids, reads.keys), False
        with contextlib.ExitStack() as cleanup:
            while True:
                if hot_key and not queued:
                    self._wait(cleanup.enter_context(self._hot_keys.queue_for(hot_key)), arrived)
                    queued = True
                started = time.monotonic()
                snapshot = self._load(reads)
                attempt.began = attempt.began or snapshot.now - (started - arrived)
                tx = snapshot.begin()
                tx.finished = {ending.id for ending in attempt.endings}
                try:
                    result = decide(tx)
                except Exception:
                    if snapshot.is_consistent():
                        raise
                    continue
                changes_jobs = attempt.endings or tx.added or tx.saved or tx.removed or tx.unblocks
                if not (changes_jobs or tx.puts or tx.deletes) and snapshot.is_consistent():
                    if attempt.reserved:
                        snapshot.release(attempt)
                    return result
                if conflicts:  # a reservation lasts only a few attempts, because its holder may die
                    attempt.reserve_for = min(2.0, 0.05 + 4 * (time.monotonic() - started))
                outcome, *conflict = snapshot.commit(tx, attempt)
                if outcome == b"done":
                    return result
                if outcome == b"full":
                    raise StoreUnavailable(
                        f"{self._client.description} is nearly out of memory, and keeps the rest "
                        "for jobs: cache less, or raise maxmemory"
                    )
                if outcome == b"refused":
                    refused = {job_id.decode() for job_id in conflict[0]}
                    attempt.endings = [one for one in attempt.endings if one.id not in refused]
                    continue
                hot_key, conflicts = conflict[0].decode(), conflicts + 1
                if attempt.reserve_for and hot_key and hot_key not in attempt.reserved:
                    attempt.reserved.append(hot_key)
                if outcome == b"reserved":
                    time.sleep(min(0.0002 * conflicts, 0.01))

    def _wait(self, is_first: threading.Event, arrived: float) -> None:
        """Wait for the threads that came earlier. Stop waiting if the server is silent."""
        timeout = call_timeout(self._client.timeout)
        while not is_first.wait(timeout / 8):
            if time.monotonic() - self._client.last_answer(arrived) >= timeout / 4:
                return

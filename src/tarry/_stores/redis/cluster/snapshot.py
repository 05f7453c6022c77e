"""What a transaction has read from several partitions, and committing it in all of them.

It reads each partition without locks. If it touches only one, it commits there as usual. Otherwise
it is a two-phase commit: see lua/prepare.lua.
"""

import contextlib
import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec

from tarry._errors import StoreUnavailable
from tarry._stores.contract import ClaimRequest, JobRow, State, Store, Transaction
from tarry._stores.partial_outage import PartDown, partial_lists, skipping_outages
from tarry._stores.redis import memory, scripts
from tarry._stores.redis.cluster import heads, layout
from tarry._stores.redis.cluster.client import PartitionClient
from tarry._stores.redis.cluster.heads import Head
from tarry._stores.redis.cluster.partitions import Partitions
from tarry._stores.redis.cluster.replicated import Replicated
from tarry._stores.redis.errors import Locked
from tarry._stores.redis.scripts import Argument, counted
from tarry._stores.redis.snapshot import SlotSnapshot
from tarry._stores.redis.transaction import CommitAttempt, Reads

# After this long, another process may abort a transaction that has been prepared.
_PATIENCE = 1.0
_PATIENCE_PER_ARGUMENT = 60e-6
_LATE = "late-unblock/"
_START_AGAIN = [b"stale", b""]


class SpanningSnapshot:
    def __init__(self, partitions: Partitions, replicated: Replicated, reads: Reads) -> None:
        self._partitions, self._replicated, self._reads = partitions, replicated, reads
        self._parts: dict[int, SlotSnapshot] = {}
        self._requests = 0
        finishing = reads.finishing
        for index in partitions.by_job(finishing.endings, lambda ending: ending.id):
            self._part(index)
        self._load(reads.ids, [key for key in reads.keys if not key.startswith(layout.REPLICATED)])
        self._copied = replicated.read([k for k in reads.keys if k.startswith(layout.REPLICATED)])
        # After the records, so that no job is missed that a record counts.
        lines = heads.of_wait_queues(partitions, finishing.waiters)
        self._waiters = [
            (head.id, name)
            for name, line in lines.items()
            for head in islice(line, finishing.waiters[name])
        ]
        self._load({job_id for job_id, _ in self._waiters}.difference(reads.ids), [])
        self._empty_queues = self._find_empty(finishing.queues)
        self.now: float = max([part.now for part in self._parts.values()], default=0)
        self.now = self.now or partitions.now()

    def _part(self, index: int) -> SlotSnapshot:
        if index not in self._parts:
            partition = self._partitions.all[index]
            partition.client.check_reachable()
            self._parts[index] = SlotSnapshot(partition.client, partition.names)
        return self._parts[index]

    def _load(self, ids: Iterable[str], keys: Iterable[str]) -> None:
        jobs, records = self._partitions.by_job(ids, str), self._partitions.by_record(keys)
        # The first key is read last, and so only once. For a cache it has the value.
        for index, part in [(i, self._part(i)) for i in reversed({**records, **jobs})]:
            part.add(Reads(jobs.get(index, []), records.get(index, []), self._reads.payloads))
            self._requests += 1
            self._parts[index] = self._parts.pop(index)  # so that the last one read is last

    def _find_empty(self, pauses: dict[str, str]) -> set[str]:
        requests = [ClaimRequest(queue, 1, key) for queue, key in pauses.items()]
        plans = zip(pauses, heads.of_queues(self._partitions, requests), strict=True)
        empty = [queue for queue, plan in plans if not plan]
        paused = read(self._partitions, self._replicated, [pauses[queue] for queue in empty])
        return {queue for queue in empty if pauses[queue] not in paused}

    def begin(self) -> Transaction:
        tx = Transaction(self.now, {}, dict(self._copied))
        for part in self._parts.values():
            own = part.begin()
            tx.jobs |= own.jobs
            tx.records |= own.records
        self._waited_in = {i: job.wait_queue for i, job in tx.jobs.items() if job.wait_queue}
        tx.waiters = [tx.jobs[i] for i, name in self._waiters if self._waited_in.get(i) == name]
        tx.empty_queues = self._empty_queues
        return tx

    def is_consistent(self) -> bool:
        """If the others are unchanged, then all was true when the last partition was read."""
        parts = [part for part in self._parts.values() if part.now]
        once_each = self._requests == len(parts)
        return all(part.is_current() for part in (parts[:-1] if once_each else parts))

    def release(self, attempt: CommitAttempt) -> None:
        for part in self._parts.values():
            part.release(attempt)

    def commit(self, tx: Transaction, attempt: CommitAttempt) -> Any:
        if not self._unblock(tx):
            return _START_AGAIN
        shares = self._split(tx)
        endings = self._partitions.by_job(attempt.endings, lambda ending: ending.id)
        arguments = {
            index: part.arguments(shares[index], replace(attempt, endings=endings.get(index, [])))
            for index, part in sorted(self._parts.items())
        }
        headers = {i: raw for part in self._parts.values() for i, raw in part.headers.items()}
        reply = [b"done"]
        if arguments:
            reply = self._commit(arguments, shares, memory.is_new_work(tx, headers))
        writes = dict.fromkeys(tx.deletes) | tx.puts
        copied = {key: new for key, new in writes.items() if key.startswith(layout.REPLICATED)}
        if copied and reply[0] == b"done":
            try:
                self._replicated.write(copied, self.now)
            except PartDown as error:  # it would say that nothing was written
                raise StoreUnavailable(str(error)) from None
        return reply

    def _unblock(self, tx: Transaction) -> bool:
        """Turn `tx.unblocks` into writes of jobs. Return False if one of those has just changed."""
        tx.jobs |= tx.saved
        left = Counter(self._waited_in.values())  # we have a newer view of these
        counts = {name: count + left[name] for name, count in tx.unblocks.items()}
        with partial_lists() as left_out:
            lines = heads.of_wait_queues(self._partitions, counts)
        own = defaultdict[str | None, list[Head]](list)
        for job in tx.jobs.values() if lines else ():
            own[job.wait_queue].append(Head(-job.priority, job.due, job.id))
        chosen: dict[str, str] = {}
        for name, line in lines.items():
            others = (head for head in line if head.id not in tx.jobs and head.id not in tx.removed)
            first = islice(
                heapq.merge(sorted(own[name], key=lambda h: h[:2]), others), tx.unblocks[name]
            )
            chosen |= {head.id: name for head in first}
        if left_out and (missing := Counter(tx.unblocks) - Counter(chosen.values())):
            self._unblock_later(tx, missing)
        unread = [job_id for job_id in chosen if job_id not in tx.jobs]
        if any(job_id in part.headers for part in self._parts.values() for job_id in unread):
            return False
        self._reads = self._reads._replace(payloads=False)
        self._load(unread, [])
        for job_id, name in chosen.items():
            found = tx.jobs.get(job_id) or self._part(self._index(job_id)).job(job_id)
            if found is None or found.wait_queue != name:
                return False
            found.state, found.wait_queue = State.READY, None
            tx.jobs[job_id] = found
            tx.save(found)
        return True

    def _unblock_later(self, tx: Transaction, counts: Counter[str]) -> None:
        """The jobs may be in a partition that is down. See `unblock_late`."""
        keys = (_LATE + os.urandom(8).hex() for _ in range(1000))
        places = ((key, layout.of_record(key, self._partitions.count)) for key in keys)
        key = next((key for key, index in places if not self._partitions.is_down(index)), _LATE)
        tx.put(key, msgspec.json.encode(dict(counts)))

    def _index(self, job_id: str) -> int:
        return layout.of_job(job_id, self._partitions.count)

    def _split(self, tx: Transaction) -> dict[int, Transaction]:
        shares = defaultdict[int, Transaction](lambda: Transaction(tx.now, tx.jobs, tx.records))
        for name in ("added", "saved", "removed"):
            jobs: dict[str, JobRow] = getattr(tx, name)
            for index, ids in self._partitions.by_job(jobs, str).items():
                setattr(shares[index], name, {job_id: jobs[job_id] for job_id in ids})
        keys = [key for key in (*tx.puts, *tx.deletes) if not key.startswith(layout.REPLICATED)]
        for index, some in self._partitions.by_record(keys).items():
            shares[index].puts = {key: tx.puts[key] for key in some if key in tx.puts}
            shares[index].deletes = tx.deletes.intersection(some)
        for index in shares:
            self._part(index)
        return shares

    def _commit(
        self, arguments: dict[int, list[Argument]], shares: dict[int, Transaction], is_new: bool
    ) -> Any:
        """Partitions are prepared in order, and nobody waits for a lock while it holds one."""
        *others, decider = arguments
        client = self._partitions.all[decider].client
        commit = scripts.COMMIT_NEW_WORK if is_new else scripts.COMMIT
        if not others:
            return client.run_script(commit, "", 0, *arguments[decider])
        prepare = scripts.PREPARE_NEW_WORK if is_new else scripts.PREPARE
        patience = _PATIENCE + _PATIENCE_PER_ARGUMENT * sum(map(len, arguments.values()))
        name, prepared, outcome = os.urandom(12).hex(), [], "abort"
        try:
            for index in others:
                jobs = (*shares[index].added.values(), *shares[index].saved.values())
                prepared.append(own := self._partitions.all[index].client)
                reply = own.run_once(
                    prepare, name, decider, patience,
                    *counted({job.wait_queue for job in jobs if job.wait_queue}), *arguments[index],
                )  # fmt: skip
                if reply[0] != b"done":
                    prepared.pop()
                    return reply
            client.check_reachable()
            outcome = ""  # until the reply, only the deciding partition knows
            own = client
            reply = client.run_once(commit, name, self.now, *arguments[decider])
            outcome = "commit" if reply[0] == b"done" else "abort"
            return reply
        except Locked as lock:
            outcome = "abort"
            if lock.is_overdue:
                self._partitions.recover(own, lock)
            return [b"reserved", b""]
        finally:
            self._resolve(name, client, prepared, outcome)

    def _resolve(
        self, name: str, decider: PartitionClient, prepared: list[PartitionClient], outcome: str
    ) -> None:
        """What fails here is done by whoever meets the locks. Until then, readers wait."""
        with skipping_outages(), contextlib.suppress(StoreUnavailable):
            decided = outcome or decider.run_once(scripts.OUTCOME, name)
            left = len(prepared)
            for client in prepared:
                with contextlib.suppress(StoreUnavailable):
                    client.run_once(scripts.RESOLVE, name, decided)
                    left -= 1
            if outcome == "commit" and not left:
                decider.execute(b"DEL", decider.prefix + b"outcome:" + name.encode())


def unblock_late(store: Store) -> None:
    """Do the unblocking that had to wait for a partition. It may make too many jobs ready."""

    def decide(tx: Transaction) -> None:
        for key, value in list(tx.records.items()):
            tx.delete(key)
            for name, count in msgspec.json.decode(value).items():
                tx.unblock(name, count)

    for _ in range(100):
        if not (page := store.scan(_LATE, 50, values=False)):
            return
        store.transact(decide, records=[record.key for record in page])


def read(partitions: Partitions, replicated: Replicated, keys: list[str]) -> dict[str, bytes]:
    """These records, though not as of one moment."""
    found = replicated.read([key for key in keys if key.startswith(layout.REPLICATED)])
    others = [key for key in keys if not key.startswith(layout.REPLICATED)]
    for index, some in partitions.by_record(others).items():
        found |= partitions.all[index].read(some)
    return found

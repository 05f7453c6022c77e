"""The store contract, over partitions."""

import contextlib
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter

from tarry._forking import reset_after_fork
from tarry._stores.contract import (
    Checkpoint,
    Claimed,
    ClaimRequest,
    Decide,
    Finishing,
    Front,
    InsertAnswer,
    JobFilter,
    JobRow,
    Line,
    NewJob,
    PollResult,
    Purged,
    Record,
    RecordChange,
    RecordLocked,
    State,
    Store,
    Success,
    T,
    Transaction,
)
from tarry._stores.partial_outage import partial_lists
from tarry._stores.redis import scripts
from tarry._stores.redis.cluster import claims, layout, snapshot
from tarry._stores.redis.cluster.partitions import Partition, Partitions
from tarry._stores.redis.cluster.replicated import Replicated
from tarry._stores.redis.cluster.snapshot import SpanningSnapshot
from tarry._stores.redis.config import RedisConfig
from tarry._stores.redis.transaction import Reads, Transactor

_id = attrgetter("id")
_FINAL_STATES = (State.SUCCEEDED, State.FAILED, State.CANCELLED)
_MANY_JOBS = 20  # an enqueue of this many goes to the partition that has got the fewest


class PartitionedStore(Store):
    def __init__(self, config: RedisConfig, namespace: str, timeout: float, migrate: bool) -> None:
        self.description, self.timeout = config.description, timeout
        self._partitions = partitions = Partitions(config, namespace, timeout, migrate)
        self._replicated = Replicated(partitions)
        load = partial(SpanningSnapshot, partitions, self._replicated)
        self._transactor = Transactor(partitions.any_node, load)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._given = [0] * self._partitions.count
        self._first = random.randrange(len(self._given))  # so that processes do not all start at 0

    def partition_of(self, job_id: str) -> int:
        return layout.of_job(job_id, self._partitions.count)

    def id_filter(self, count: int) -> Callable[[str], bool] | None:
        partitions, size = self._partitions, self._partitions.count
        if count < _MANY_JOBS and not partitions.nodes.down:
            return None
        order = [(self._first + n) % size for n in range(size)]
        wanted = [index for index in order if not partitions.is_down(index)] or order
        if count >= _MANY_JOBS:
            wanted = [min(wanted, key=self._given.__getitem__)]
            least = self._given[wanted[0]]  # one that was down need not make up for that
            self._given = [max(given, least) for given in self._given]
            self._given[wanted[0]] += count
        return lambda job_id: layout.of_job(job_id, size) in wanted

    def insert(self, jobs: Sequence[NewJob]) -> bool:
        groups = self._partitions.by_job(jobs, _id)
        if len(groups) <= 1:
            return any(self._partitions.all[index].insert(jobs) for index in groups)

        def add(tx: Transaction) -> None:
            for job in jobs:
                if job.id not in tx.jobs:
                    tx.add(job.row(tx.now))

        self.transact(add, jobs=list(map(_id, jobs)), payloads=False)
        return False

    def _has_records(self, index: int, keys: Collection[str]) -> bool:
        is_copied = any(key.startswith(layout.REPLICATED) for key in keys)
        return not is_copied and self._partitions.by_record(keys).keys() <= {index}

    def insert_if(self, job: JobRow, changes: Sequence[RecordChange]) -> InsertAnswer | None:
        index = layout.of_job(job.id, self._partitions.count)
        if not self._has_records(index, [change.key for change in changes]):
            return None
        return self._partitions.all[index].insert_if(job, changes)

    def poll(self) -> PollResult:
        with partial_lists():
            found = self._partitions.ask_all(Partition.poll_fronts).values()
        firsts: dict[str, tuple[float, float]] = {}
        for _, fronts, _ in found:
            for queue, first in fronts.items():
                firsts[queue] = min(first, firsts.get(queue, first))
        return PollResult(
            max(now for now, _, _ in found),
            {queue: due for queue, (_, due) in firsts.items()},
            min((due for _, _, due in found if due is not None), default=None),
        )

    def claim_many(self, requests: Sequence[ClaimRequest], token: str) -> list[Claimed]:
        paused = snapshot.read(self._partitions, self._replicated, [r.unless for r in requests])
        served = [
            request for request in requests if request.limit > 0 and request.unless not in paused
        ]
        return claims.claim(self._partitions, served, token)

    def fronts(self, lines: Sequence[Line]) -> list[Front | None]:
        with partial_lists():
            found = self._partitions.ask_all(lambda partition: partition.fronts(lines)).values()
        return [
            min(filter(None, some), key=lambda it: (-it.priority, it.due, it.id), default=None)
            for some in zip(*found, strict=True)
        ]

    def finish(self, successes: Sequence[Success]) -> list[str]:
        refused: list[str] = []
        for index, some in self._partitions.by_job(successes, _id).items():
            try:
                refused += self._partitions.all[index].finish(some)
            except RecordLocked:
                refused += map(_id, some)
        return refused

    def checkpoint(self, checkpoints: Sequence[Checkpoint]) -> set[str]:
        applied: set[str] = set()
        for index, some in self._partitions.by_job(checkpoints, _id).items():
            with contextlib.suppress(RecordLocked):
                whole = [one for one in some if self._has_records(index, one.records)]
                applied |= self._partitions.all[index].checkpoint(whole)
        return applied

    def transact(
        self,
        decide: Decide[T],
        *,
        jobs: Collection[str] = (),
        records: Collection[str] = (),
        skip_locked: bool = False,
        finishing: Finishing | None = None,
        payloads: bool = True,
    ) -> T:
        return self._transactor.run(decide, Reads.of(jobs, records, payloads, finishing))

    def get(self, ids: Collection[str], *, payloads: bool = True) -> dict[str, JobRow]:
        found: dict[str, JobRow] = {}
        for index, some in self._partitions.by_job(ids, str).items():
            found |= self._partitions.all[index].get(some, payloads=payloads)
        return {job_id: found[job_id] for job_id in ids if job_id in found}

    def find(self, where: JobFilter, limit: int, before: str | None = None) -> list[JobRow]:
        def page(partition: Partition, size: int, last: JobRow | None) -> list[JobRow]:
            return partition.find(where, size, last.id if last else before)

        if before is None and where == JobFilter():  # a copy begins so, and no worker may run
            self._partitions.recover_overdue()
        return self._partitions.merge(page, limit, _id, reverse=True)

    def count(self) -> dict[str, dict[State, int]]:
        totals = defaultdict[str, Counter[State]](Counter)
        for counts in self._partitions.ask_all(Partition.count).values():
            for queue, states in counts.items():
                totals[queue].update(states)
        return {queue: dict(states) for queue, states in totals.items()}

    def read(self, keys: Collection[str]) -> dict[str, bytes]:
        return self.transact(attrgetter("records"), records=keys) if keys else {}

    def scan(
        self, prefix: str, limit: int, after: str | None = None, *, values: bool = True
    ) -> list[Record]:
        def page(partition: Partition, size: int, last: Record | None) -> list[Record]:
            return partition.scan(prefix, size, last.key if last else after, values=values)

        if prefix.startswith(layout.REPLICATED):
            return self._replicated.scan(prefix, after, values)[:limit]
        if (index := layout.of_prefix(prefix, self._partitions.count)) is not None:
            return page(self._partitions.all[index], limit, None)
        found = self._partitions.merge(page, limit, attrgetter("key"))
        if any(own.startswith(prefix) for own in layout.REPLICATED):
            found += self._replicated.scan(prefix, after, values)
        return sorted(found, key=attrgetter("key"))[:limit]

    def purge(self, limit: int, at_most: int) -> Purged:
        """It also completes the transactions that a crash or an outage has interrupted."""
        with partial_lists() as left_out:
            self._partitions.recover_overdue()
            if not left_out:
                snapshot.unblock_late(self)
            return self._purge(limit, at_most)

    def _purge(self, limit: int, at_most: int) -> Purged:
        """In a state with too many jobs, each partition gives up the same share of its own."""
        partitions = self._partitions
        sizes = {
            index: [sum(own.get(state, 0) for own in counts.values()) for state in _FINAL_STATES]
            for index, counts in partitions.ask_all(Partition.count).items()
        }
        totals = [sum(column) for column in zip(*sizes.values(), strict=True)]
        if max(totals) <= at_most:
            done = list(partitions.ask_all(lambda one: one.purge(limit, at_most)).values())
        else:
            kept = [
                _shares([own[n] for own in sizes.values()], at_most) for n in range(len(totals))
            ]
            done = [
                partitions.all[index].purge_states(limit, list(own))
                for index, own in zip(sizes, zip(*kept, strict=True), strict=True)
            ]
        return Purged(any(one.more for one in done), [i for one in done for i in one.needs_hooks])

    def _fullest(self) -> tuple[float, list[Partition]]:
        """The highest share of memory that a primary uses, and that primary's partitions."""
        by_node = defaultdict[object, list[Partition]](list)
        for partition in self._partitions.all:
            if not partition.client.is_down:
                by_node[self._partitions.nodes.owners[partition.client.prefix]].append(partition)
        used = [(some[0].memory_used(), some) for some in by_node.values()]
        return max(used, key=lambda one: one[0], default=(0.0, []))

    def memory_used(self) -> float:
        return self._fullest()[0]

    def succeeded_jobs(self, skip: int, limit: int) -> list[JobRow | None]:
        jobs = [job for one in self._fullest()[1] for job in one.succeeded_jobs(0, skip + limit)]
        return sorted(jobs, key=lambda job: job.delete_at if job else 0)[skip : skip + limit]

    def now(self) -> float:
        return self._partitions.now()

    def publish(self, channel: str, message: str = "") -> None:
        self._partitions.notifier.publish(channel, message)

    def listen(self, channel: str, callback: Callable[[str], None]) -> Callable[[], None]:
        return self._partitions.notifier.listen(channel, callback)

    def migrate(self) -> tuple[int, int]:
        return self._partitions.set_up(migrate=True), scripts.BASE_FORMAT

    def close(self) -> None:
        self._partitions.notifier.close()
        self._partitions.nodes.close()


def _shares(sizes: list[int], at_most: int) -> list[int]:
    """Whole numbers in the proportions of `sizes`, which add up to `at_most`."""
    if (total := sum(sizes)) <= at_most:
        return [at_most] * len(sizes)
    ends = [end * at_most // total for end in accumulate(sizes, initial=0)]
    return [end - start for start, end in pairwise(ends)]

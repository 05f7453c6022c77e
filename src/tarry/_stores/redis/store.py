"""The store contract, as calls of the scripts."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from operator import attrgetter

from tarry._errors import ConfigError
from tarry._stores.common import marked_queues
from tarry._stores.contract import (
    FORMAT,
    JOBS_CHANNEL,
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
    State,
    Store,
    Success,
    T,
)
from tarry._stores.redis import checkpointing, conditional, rows, scripts
from tarry._stores.redis.client import RedisClient, ServerRoute
from tarry._stores.redis.config import RedisConfig
from tarry._stores.redis.connector import Connector, parse_info
from tarry._stores.redis.errors import OutOfMemory
from tarry._stores.redis.notifier import RedisNotifier
from tarry._stores.redis.queue_names import QueueNames
from tarry._stores.redis.scripts import Argument, counted
from tarry._stores.redis.snapshot import SlotSnapshot
from tarry._stores.redis.transaction import Reads, Transactor

_STEP = 1000  # jobs or records for one script, because the server does nothing else meanwhile
_CANDIDATES = 5000  # ids that one round of `find` reads from all indexes together
_MAX_INT = 2**31 - 1
_HIDDEN_RECORDS = marked_queues.PAUSE_KEYS[0].encode()

# Neighbours that have these fields in common are sent as one run.
_new_job_fields = attrgetter(
    "task", "queue", "priority", "owner", "metadata", "delay", "at", "min_format"
)
_success_fields = attrgetter("token", "result", "keep")


def namespace_prefix(namespace: str) -> bytes:
    """The braces put all keys with this prefix in one slot of a cluster."""
    return f"tarry:{{{namespace}}}:".encode()


def channel_of(namespace: str, db: int) -> bytes:
    # All databases of a server share its channels, so the name includes the database. Earlier
    # releases listen on the same name, so it must not change.
    return namespace_prefix(namespace) + b"hints:%d" % db


class SlotStore(Store):
    """The jobs and records under one prefix: a whole namespace, or one of its partitions."""

    def __init__(self, client: RedisClient, notifier: RedisNotifier) -> None:
        self.description, self.timeout = client.description, client.timeout
        self.client, self._notifier = client, notifier
        self._record_prefix = client.prefix + b"record:"
        self.names = QueueNames(self.read)
        self._transactor = Transactor(client, partial(SlotSnapshot.load, client, self.names))

    def insert(self, jobs: Sequence[NewJob]) -> bool:
        if not jobs:
            return False
        first = jobs[0]
        if len(jobs) == 1 and not first.delay and first.at is None and first.min_format == 1:
            publish = self._notifier.arguments([(JOBS_CHANNEL, first.queue)])
            if self.client.run_script(scripts.INSERT_ONE, *rows.encode_ready(first), *publish):
                self._notifier.dispatch(JOBS_CHANNEL, first.queue)
                return True
            return False
        arguments = counted(
            [job.id for job in jobs], [job.payload for job in jobs], rows.pause_records(jobs)
        )
        for fields, run in groupby(jobs, _new_job_fields):
            arguments += rows.encode_new(*fields), len(list(run))
        self.client.run_script(scripts.INSERT, *arguments)
        return False

    def insert_if(self, job: JobRow, changes: Sequence[RecordChange]) -> InsertAnswer | None:
        return conditional.insert_if(self.client, job, changes)

    def poll(self) -> PollResult:
        now, firsts, next_due = self.poll_fronts()
        return PollResult(now, {queue: due for queue, (_, due) in firsts.items()}, next_due)

    def poll_fronts(self) -> tuple[float, dict[str, tuple[float, float]], float | None]:
        """`poll`, with the score and the due time of each queue's first job."""
        now, queues, next_due = self.client.run_script(scripts.POLL, _STEP)
        firsts: dict[str, tuple[float, float]] = {}
        self.names.learn(stored.decode() for stored, _, _ in queues)
        for stored, score, due in queues:
            queue, min_format = self.names.resolve(stored.decode())
            if min_format <= FORMAT:
                first = float(score), float(due)
                firsts[queue] = min(first, firsts.get(queue, first))
        return float(now), firsts, None if next_due is None else float(next_due)

    def fronts(self, lines: Sequence[Line]) -> list[Front | None]:
        arguments: list[Argument] = []
        for line in lines:
            key = f"gate:{line.name}"
            if line.min_format is not None:
                key = f"queue:{marked_queues.stored_name(line.name, line.min_format)}"
            arguments += key, "" if line.priority is None else -line.priority, line.lowest_due
        found = self.client.run_script(scripts.FRONTS, *arguments) if lines else []
        return [it and Front(it[0].decode(), -int(float(it[1])), float(it[2])) for it in found]

    def claim_many(self, requests: Sequence[ClaimRequest], token: str) -> list[Claimed]:
        arguments: list[Argument] = []
        for request in requests:
            if request.limit > 0:
                names = marked_queues.claimable_names(request.queue, request.max_format)
                arguments += min(request.limit, _MAX_INT), request.unless, *counted(names)
        if not arguments:
            return []
        ids, payloads, indexes, kinds = self.client.run_script(
            scripts.CLAIM, rows.optional(token), *arguments
        )
        real = marked_queues.real_names(request.queue for request in requests)
        kinds = [
            (task.decode(), attempt, metadata, real[name.decode()])
            for name, task, attempt, metadata in kinds
        ]
        jobs = zip(ids, payloads, map(kinds.__getitem__, indexes), strict=True)
        # A job whose payload was evicted is still returned. It then fails, where users can see it.
        return [
            Claimed(job_id.decode(), task, attempt, payload or b"", metadata, queue)
            for job_id, payload, (task, attempt, metadata, queue) in jobs
        ]

    def finish(self, successes: Sequence[Success]) -> list[str]:
        if not successes:
            return []
        arguments = counted([success.id for success in successes])
        for (token, result, keep), run in groupby(successes, _success_fields):
            arguments += rows.optional(token), rows.optional(result), float(keep), len(list(run))
        return [job_id.decode() for job_id in self.client.run_script(scripts.FINISH, *arguments)]

    def checkpoint(self, checkpoints: Sequence[Checkpoint]) -> set[str]:
        return checkpointing.write(self.client, checkpoints) if checkpoints else set()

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
        return (
            SlotSnapshot.load(self.client, self.names, Reads([*ids], [], payloads)).begin().jobs
            if ids
            else {}
        )

    def find(self, where: JobFilter, limit: int, before: str | None = None) -> list[JobRow]:
        state = rows.STATE_CODES[where.state] if where.state else 0
        queue, task, owner = map(rows.optional, (where.queue, where.task, where.owner))
        marked = marked_queues.stored_name(where.queue or "", 2)
        bound = b"+" if before is None else b"(" + before.encode()
        found: list[JobRow] = []
        deep: set[bytes] = set()
        step = min(limit, _STEP)
        while len(found) < limit:
            lists = self.client.run_script(
                scripts.CANDIDATES, state, queue, marked, task, owner, bound, step, _CANDIDATES,
                *counted(deep),
            )  # fmt: skip
            # An index that has more may hold unseen ids below the last id that it gave.
            floor, key = max(((ids[-1], key) for key, cut, ids in lists if cut), default=(b"", b""))
            deep.add(key)
            certain = sorted({i for _, _, ids in lists for i in ids if i >= floor}, reverse=True)
            if page := certain[:step]:
                headers = self.client.run_script(scripts.HEADERS, owner, *counted(page))
                pairs = zip(page, headers, strict=True)
                jobs = (
                    self.names.decode_job(i.decode(), header, None) for i, header in pairs if header
                )
                found += (job for job in jobs if _matches(job, where))
            if not floor and len(certain) <= step:
                break
            bound, step = b"(" + page[-1], min(2 * step, _STEP)
        return found[:limit]

    def count(self) -> dict[str, dict[State, int]]:
        counts: dict[str, dict[State, int]] = {}
        groups = self.client.run_script(scripts.COUNT)
        self.names.learn(stored.decode() for stored, _, _ in groups)
        for stored, name, size in groups:
            queue, _ = self.names.resolve(stored.decode())
            states, state = counts.setdefault(queue, {}), State(name.decode())
            states[state] = states.get(state, 0) + size
        return counts

    def read(self, keys: Collection[str]) -> dict[str, bytes]:
        if not keys:
            return {}
        records = self.client.execute(
            b"MGET", *[self._record_prefix + key.encode() for key in keys]
        )
        pairs = zip(keys, records, strict=True)
        return {key: raw[rows.RECORD_HEADER_BYTES :] for key, raw in pairs if raw}

    def scan(
        self, prefix: str, limit: int, after: str | None = None, *, values: bool = True
    ) -> list[Record]:
        low = b"[" + prefix.encode() if after is None or after < prefix else b"(" + after.encode()
        high = b"(" + prefix.encode() + b"\xff"  # a byte that UTF-8 never has
        found: list[Record] = []
        step = min(limit, _STEP)
        while len(found) < limit:
            last, page = self.client.run_script(scripts.SCAN, low, high, step, int(values))
            found += (
                Record(key.decode(), raw[rows.RECORD_HEADER_BYTES :], rows.record_expiry(raw), size)
                for key, raw, size in page
                if not key.startswith(_HIDDEN_RECORDS)
            )
            if last is None:
                break
            low, step = b"(" + last, min(2 * step, _STEP)
        return found[:limit]

    def purge(self, limit: int, at_most: int) -> Purged:
        return self.purge_states(limit, [at_most] * 3)

    def purge_states(self, limit: int, at_most: list[int]) -> Purged:
        """`at_most` has a number for the succeeded, the failed and the cancelled jobs."""
        more, needs_hooks = self.client.run_script(
            scripts.PURGE, min(limit, _MAX_INT), *counted(at_most), FORMAT
        )
        return Purged(bool(more), [job_id.decode() for job_id in needs_hooks])

    def memory_used(self) -> float:
        try:
            info = parse_info(self.client.execute(b"INFO", b"memory"))
        except ConfigError:  # this user may not call INFO, so it can only tell full from not full
            try:
                self.client.run_script(scripts.CHECK_MEMORY)
            except OutOfMemory:
                return 1.0
            return 0.0
        limit = int(info.get("maxmemory", 0))
        used = int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))
        return used / limit if limit else 0.0

    def succeeded_jobs(self, skip: int, limit: int) -> list[JobRow | None]:
        ids, headers = self.client.run_script(scripts.SUCCEEDED, skip, skip + limit - 1)
        return [
            self.names.decode_job(job_id.decode(), header, None) if header else None
            for job_id, header in zip(ids, headers, strict=True)
        ]

    def now(self) -> float:
        return self.client.now()

    def publish(self, channel: str, message: str = "") -> None:
        self._notifier.publish(channel, message)

    def listen(self, channel: str, callback: Callable[[str], None]) -> Callable[[], None]:
        return self._notifier.listen(channel, callback)

    def close(self) -> None:
        self._notifier.close()
        self.client.route.close()


class RedisStore(SlotStore):
    def __init__(self, config: RedisConfig, namespace: str, timeout: float, migrate: bool) -> None:
        prefix = namespace_prefix(namespace)
        self._config, self._connector = config, Connector(config, prefix, migrate)
        client = RedisClient(
            config, prefix, timeout, ServerRoute(self._connector.connect, config.max_connections)
        )
        super().__init__(client, RedisNotifier(client, channel_of(namespace, config.db)))

    def migrate(self) -> tuple[int, int]:
        with closing(ServerRoute(partial(self._connector.connect_to, None), 1)) as route:
            client = RedisClient(self._config, self.client.prefix, self.timeout, route)
            found: int = client.run_script(scripts.MIGRATE, 1)
        self._connector.refuse_newer_format(found)
        return found, scripts.BASE_FORMAT


def _matches(job: JobRow, where: JobFilter) -> bool:
    return (
        where.state in (None, job.state)
        and where.queue in (None, job.queue)
        and where.task in (None, job.task)
        and where.owner in (None, job.owner)
    )

"""The store contract, as calls of the scripts."""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from operator import attrgetter

from tarry._stores.contract import (
    Claimed,
    Decide,
    JobFilter,
    JobRow,
    NewJob,
    Outlook,
    Purged,
    Record,
    State,
    Store,
    Success,
    T,
)
from tarry._stores.redis import rows, scripts
from tarry._stores.redis.address import parse
from tarry._stores.redis.hints import Hints
from tarry._stores.redis.pool import Pool
from tarry._stores.redis.scripts import counted
from tarry._stores.redis.transaction import Snapshot, transact
from tarry._stores.redis.turns import Turns

_STEP = 1000  # jobs or records per script, where work can be split: a script stops the server
_CANDIDATES = 5000  # ids that one round of `find` reads from all indexes together
_MOST = 2**31 - 1

_likeness = attrgetter("task", "queue", "priority", "owner", "notes", "delay", "at")
_outcome = attrgetter("token", "result", "keep")


class RedisStore(Store):
    def __init__(self, url: str, *, namespace: str, timeout: float, migrate: bool) -> None:
        address = parse(url)
        self.description = address.description
        self.timeout = timeout
        # The braces put the whole namespace in one slot of a cluster.
        prefix = f"tarry:{{{namespace}}}:".encode()
        self._record_prefix = prefix + b"record:"
        self._pool = Pool(address, prefix, timeout, migrate)
        self._turns = Turns()
        # Channels, unlike keys, are shared by all of a server's databases.
        self._hints = Hints(self._pool, prefix + b"hints:%d" % address.db)

    def insert(self, jobs: Sequence[NewJob]) -> None:
        if not jobs:
            return
        if len(jobs) == 1 and not jobs[0].delay and jobs[0].at is None:
            self._pool.run(scripts.INSERT_ONE, *rows.encode_ready(jobs[0]))
            return
        arguments = counted([job.id for job in jobs], [job.payload for job in jobs])
        for fields, run in groupby(jobs, _likeness):
            arguments += rows.encode_new(*fields), len(list(run))
        self._pool.run(scripts.INSERT, *arguments)

    def poll(self) -> Outlook:
        now, ready, next_due = self._pool.run(scripts.POLL, _STEP)
        return Outlook(
            float(now),
            {queue.decode(): float(due) for queue, due in ready},
            None if next_due is None else float(next_due),
        )

    def claim(self, queue: str, limit: int, token: str, unless: str) -> list[Claimed]:
        if limit <= 0:
            return []
        ids, payloads, indexes, kinds = self._pool.run(
            scripts.CLAIM, queue, min(limit, _MOST), rows.optional(token), unless
        )
        kinds = [(task.decode(), attempt, notes) for task, attempt, notes in kinds]
        jobs = zip(ids, payloads, map(kinds.__getitem__, indexes), strict=True)
        # A job whose payload was evicted goes on to fail in plain sight, for want of arguments.
        return [
            Claimed(job_id.decode(), task, attempt, payload or b"", notes)
            for job_id, payload, (task, attempt, notes) in jobs
        ]

    def finish(self, successes: Sequence[Success]) -> list[str]:
        if not successes:
            return []
        arguments = counted([success.id for success in successes])
        for (token, result, keep), run in groupby(successes, _outcome):
            arguments += rows.optional(token), rows.optional(result), float(keep), len(list(run))
        return [job_id.decode() for job_id in self._pool.run(scripts.FINISH, *arguments)]

    def transact(
        self,
        decide: Decide[T],
        *,
        jobs: Collection[str] = (),
        records: Collection[str] = (),
        skip_locked: bool = False,
    ) -> T:
        return transact(self._pool, self._turns, decide, jobs, records)

    def get(self, ids: Collection[str]) -> dict[str, JobRow]:
        return Snapshot(self._pool, list(ids), []).begin().jobs if ids else {}

    def find(self, where: JobFilter, limit: int, before: str | None = None) -> list[JobRow]:
        state = rows.STATE_CODES[where.state] if where.state else 0
        queue, task, owner = map(rows.optional, (where.queue, where.task, where.owner))
        bound = b"+" if before is None else b"(" + before.encode()
        found: list[JobRow] = []
        deep: set[bytes] = set()
        step = min(limit, _STEP)
        while len(found) < limit:
            lists = self._pool.run(
                scripts.CANDIDATES, state, queue, task, owner, bound, step, _CANDIDATES,
                *counted(deep),
            )  # fmt: skip
            # Below the end of a list that was cut short, its index may hold ids not yet seen.
            floor, key = max(((ids[-1], key) for key, cut, ids in lists if cut), default=(b"", b""))
            deep.add(key)
            certain = sorted({i for _, _, ids in lists for i in ids if i >= floor}, reverse=True)
            if page := certain[:step]:
                heads = self._pool.run(scripts.HEADS, owner, *counted(page))
                pairs = zip(page, heads, strict=True)
                jobs = (rows.decode(i.decode(), head, None) for i, head in pairs if head)
                found += (job for job in jobs if _matches(job, where))
            if not floor and len(certain) <= step:
                break
            bound, step = b"(" + page[-1], min(2 * step, _STEP)
        return found[:limit]

    def count(self) -> dict[str, dict[State, int]]:
        counts: dict[str, dict[State, int]] = {}
        for queue, name, size in self._pool.run(scripts.COUNT):
            states, state = counts.setdefault(queue.decode(), {}), State(name.decode())
            states[state] = states.get(state, 0) + size
        return counts

    def read(self, keys: Collection[str]) -> dict[str, bytes]:
        if not keys:
            return {}
        records = self._pool.ask(b"MGET", *[self._record_prefix + key.encode() for key in keys])
        pairs = zip(keys, records, strict=True)
        return {key: raw[rows.RECORD_HEAD_BYTES :] for key, raw in pairs if raw}

    def scan(
        self, prefix: str, limit: int, after: str | None = None, *, values: bool = True
    ) -> list[Record]:
        low = b"[" + prefix.encode() if after is None or after < prefix else b"(" + after.encode()
        high = b"(" + prefix.encode() + b"\xff"  # a byte that UTF-8 never has
        found: list[Record] = []
        step = min(limit, _STEP)
        while len(found) < limit:
            last, page = self._pool.run(scripts.SCAN, low, high, step, int(values))
            found += (
                Record(key.decode(), raw[rows.RECORD_HEAD_BYTES :], rows.record_expiry(raw), size)
                for key, raw, size in page
            )
            if last is None:
                break
            low, step = b"(" + last, min(2 * step, _STEP)
        return found[:limit]

    def purge(self, limit: int, at_most: int) -> Purged:
        more, watched = self._pool.run(scripts.PURGE, min(limit, _MOST), at_most)
        return Purged(bool(more), [job_id.decode() for job_id in watched])

    def now(self) -> float:
        seconds, microseconds = self._pool.ask(b"TIME")
        return int(seconds) + int(microseconds) / 1e6

    def publish(self, channel: str, message: str = "") -> None:
        self._hints.publish(channel, message)

    def listen(self, channel: str, hear: Callable[[str], None]) -> Callable[[], None]:
        return self._hints.listen(channel, hear)

    def migrate(self) -> tuple[int, int]:
        return self._pool.run(scripts.MIGRATE, 1), scripts.FORMAT

    def close(self) -> None:
        self._hints.close()
        self._pool.close()


def _matches(job: JobRow, where: JobFilter) -> bool:
    return (
        where.state in (None, job.state)
        and where.queue in (None, job.queue)
        and where.task in (None, job.task)
        and where.owner in (None, job.owner)
    )

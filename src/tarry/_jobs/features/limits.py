"""Concurrency and rate limits for the whole cluster: `concurrency=` and `rate=`.

A limit is enforced when a claimed job is admitted. Each key of a limit has a `Limiter` record.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument, TarryError
from tarry._jobs.features import limiter as limiters
from tarry._jobs.features.limiter import Limiter
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.state import lifecycle, queues
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobFilter, JobRow, State

_RATE = "rate/"
_PREFIXES = ("concurrency/", _RATE)
_UNBLOCK_AT_ONCE = 1000


def _digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:32]


_NO_KEY = _digest(b"")


@dataclass(frozen=True)
class Limit:
    """The long form of a task's `concurrency=` option. It holds across all workers.

    Args:
        count: How many of the task's jobs may run at once.
        per: A parameter. Each of its values then has a limit of its own.

    Raises:
        InvalidArgument: `count` is not a whole number of at least 1.

    Example:
        @app.task(concurrency=tarry.Limit(2, per="tenant"))
        def sync(tenant: str) -> None: ...
    """

    count: int
    _: KW_ONLY
    per: str | None = None

    def __post_init__(self) -> None:
        checks.whole(self.count, "Limit's count", 1)


@dataclass(frozen=True)
class Rate:
    """A limit on how often a task's jobs start, across all workers. Retries count too.

    Args:
        count: How many jobs may start in any `period`.
        period: Seconds or a `timedelta`.
        per: A parameter. Each of its values then has a rate of its own.

    Raises:
        InvalidArgument: `count` is not a whole number of at least 1, or `period` is not above 0.

    Example:
        @app.task(rate=tarry.Rate(100, 60, per="tenant"))
        def call_partner(tenant: str) -> None: ...
    """

    count: int
    period: Duration
    _: KW_ONLY
    per: str | None = None

    def __post_init__(self) -> None:
        checks.whole(self.count, "Rate's count", 1)
        checks.seconds(self.period, "Rate's period", zero=False)


class _Rule(NamedTuple):
    size: int
    period: float | None  # None for a concurrency limit
    per: str | None


class _TaskLimits(dict[str, _Rule]):
    """A task's limits, by their kind: "concurrency" or "rate"."""


class LimitMetadata(FeatureMetadata):
    # The limiters that count the job. The first release drops those of rates at admission.
    keys: list[str] = msgspec.field(name="limits", default_factory=list)


def _rules(task: Definition, args: bytes) -> dict[str, _Rule]:
    """Return the limits that a call counts against, by the keys of their limiters."""
    rules = {}
    for kind, rule in (task.settings(_TaskLimits) or {}).items():
        digest = _digest(task.signature.key(args, [rule.per])) if rule.per else _NO_KEY
        rules[f"{kind}/{task.name}/{digest}"] = rule
    return rules


def _load(tx: JobTransaction, key: str, rule: _Rule | None) -> Limiter:
    limiter = limiters.load(tx, key)
    if rule:
        limiter.configure(rule.size, rule.period)
    return limiter


def _block(tx: JobTransaction, job: LoadedJob, key: str, limiter: Limiter) -> None:
    limiter.blocked += 1
    lifecycle.block(tx, job, key)


def _is_counted_until_now(job: LoadedJob, rate_key: str) -> bool:
    """A rate counts a job as blocked or reserved only until its admission.

    A claimed job that goes back to its queue without an admission keeps its reservation.
    """
    claimed = job.row.state in (State.RUNNING, State.SUCCEEDED)
    return not claimed or job.metadata.blocked_by == rate_key or job.metadata.reason is not None


def _task_name(key: str) -> str:
    return key.partition("/")[2].rpartition("/")[0]


class Limits(JobFeature):
    options = frozenset({"concurrency", "rate"})
    wait_reasons: Mapping[str, str] = {"concurrency": "a concurrency limit", "rate": "a rate limit"}
    checked_records: Mapping[str, int] = dict.fromkeys(_PREFIXES, 1000)
    batched_fields = frozenset({"limits"})

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._held_up: set[str] = set()  # tasks whose reservations expired while jobs waited
        self._unserved: Iterator[list[JobRow]] | None = None
        engine.timers.handlers[limiters.TIMER] = self._on_timer

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        limit, rate, rules = options.get("concurrency"), options.get("rate"), _TaskLimits()
        if limit is not None:
            limit = limit if isinstance(limit, Limit) else Limit(limit)
            rules["concurrency"] = _Rule(limit.count, None, limit.per)
        if rate is not None:
            if not isinstance(rate, Rate):
                raise InvalidArgument(f"rate must be a tarry.Rate, got {rate!r}")
            rules["rate"] = _Rule(rate.count, checks.seconds(rate.period, "period"), rate.per)
            task.admitted_just_before_start = True
        if rules:
            task.require_parameters(rule.per for rule in rules.values() if rule.per is not None)
            task.add_settings(rules)
            task.has_metadata = task.counted_at_admission = True
            # Only a job that is still ours may become a holder, or nothing would release it.
            task.checked_at_admission |= limit is not None

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        if task and task.settings(_TaskLimits):
            metadata.of(LimitMetadata).keys = list(_rules(task, args))

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        if phase is Phase.FINISH:
            return self.next_wait_queues(metadata)
        in_user_transaction = phase is Phase.ENQUEUE_IN_USER_TRANSACTION
        return [] if in_user_transaction else metadata.of(LimitMetadata).keys

    def next_wait_queues(self, metadata: JobMetadata) -> list[str]:
        return [key for key in metadata.of(LimitMetadata).keys if not key.startswith(_RATE)]

    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        """Block a new job at once if it could not start, so it delays no other key's jobs."""
        rules = task.settings(_TaskLimits) if task else None
        # A user's transaction may stay open for long, and must not hold the limiter meanwhile.
        if not rules or job.row.state is not State.READY or tx.in_user_transaction:
            return
        keys = job.metadata.of(LimitMetadata).keys
        loaded = {key: _load(tx, key, rules[key.partition("/")[0]]) for key in keys}
        for key, limiter in loaded.items():
            if limiter.waiting > 0 or limiter.available(tx.now) <= limiter.reserved:
                _block(tx, job, key, limiter)
                limiters.save(tx, key, limiter)
                return
        for key, limiter in loaded.items():
            limiter.reserve(1, tx.now)
            limiters.save(tx, key, limiter)

    def _current_rules(
        self, tx: JobTransaction, job: LoadedJob, task: Definition
    ) -> dict[str, _Rule]:
        """Computed again: the job may have been sent by name, or before a limit was changed."""
        keyed = any(rule.per for rule in (task.settings(_TaskLimits) or {}).values())
        try:
            args = payload.unpack(self._engine.core, tx.payload(job)).args if keyed else b""
            rules = _rules(task, bytes(args))
        except TarryError:
            return {}  # the job fails on the same error before its function is called
        if len(task.names) == 1:
            return rules
        # Jobs from before a rename are counted under the old name, so this one must be too.
        return rules | {old: rule for key, rule in rules.items() for old in task.renamed(key)}

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        own = job.metadata.of(LimitMetadata)
        if not own.keys and task.settings(_TaskLimits) is None:
            return True
        rules = self._current_rules(tx, job, task)
        loaded = {key: _load(tx, key, rules.get(key)) for key in [*rules, *own.keys]}
        for key, limiter in loaded.items():
            limiter.release(job, key)
        if job.metadata.blocked_by or own.keys != list(rules):
            job.metadata.blocked_by, own.keys = None, list(rules)
            tx.save(job)
        full = next((key for key in rules if loaded[key].available(tx.now) <= 0), None)
        if full:
            _block(tx, job, full, loaded[full])
        else:
            for key in rules:
                loaded[key].acquire(job.row.id, tx.now)
        for key, limiter in loaded.items():
            limiters.save(tx, key, limiter)
        return not full

    def on_unstarted(self, tx: JobTransaction, job: LoadedJob) -> None:
        task = self._engine.tasks.get(job.row.task)
        if task and "rate" in (task.settings(_TaskLimits) or ()):
            for key, rule in self._current_rules(tx, job, task).items():
                if rule.period is not None:
                    limiter = _load(tx, key, rule)
                    limiter.forget_start(job.row.started_at or tx.now)
                    limiters.save(tx, key, limiter)

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        keys = job.metadata.of(LimitMetadata).keys
        for key in keys:
            if key.startswith(_RATE) and not _is_counted_until_now(job, key):
                continue
            limiter = limiters.load(tx, key)
            limiter.release(job, key)
            limiters.save(tx, key, limiter)
        if job.metadata.blocked_by in keys:
            job.metadata.blocked_by = None

    def _on_timer(self, keys: list[str]) -> None:
        def decide(tx: JobTransaction) -> set[str]:
            held_up = set()
            for key in keys:
                limiter = limiters.load(tx, key)
                if limiters.expire_reservations(tx, key, limiter):
                    held_up.add(_task_name(key))
                limiters.save(tx, key, limiter)
            return held_up

        self._held_up |= self._engine.transact(decide, records=keys, wait=False)

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        key = job.row.wait_queue or ""
        if key.startswith(_PREFIXES) and not limiters.load(tx, key).blocked:
            lifecycle.unblock(tx, job)
            return "waited for a limit that did not count it"
        return None

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        if tx.record(key) is None:
            return None
        limiter = limiters.load(tx, key)
        if false := self._drop_false_holders(tx, key, limiter):
            finding = f"was held by job {false[0]}, which is not running"
        elif self._follow_code(key, limiter):
            finding = "has been changed in the code"
        elif limiters.has_lost_timer(tx, key, limiter):
            due, limiter.timer = checks.moment(limiter.timer), 0
            finding = (
                f"had waiting jobs, but its timer for {due:%Y-%m-%d %H:%M:%S} UTC did not fire"
            )
        else:
            return None
        limiters.save(tx, key, limiter)
        return f"the {key.partition('/')[0]} limit of {_task_name(key)} {finding}"

    def _drop_false_holders(self, tx: JobTransaction, key: str, limiter: Limiter) -> list[str]:
        def holds(job: LoadedJob | None) -> bool:
            if job is None or job.row.state is not State.RUNNING:
                return False
            return key in job.metadata.of(LimitMetadata).keys

        false = [job_id for job_id in limiter.holders if not holds(tx.job(job_id))]
        for job in filter(None, map(tx.job, false)):
            lifecycle.run_deferred_hooks(self._engine, tx, job)
        limiter.holders = [job_id for job_id in limiter.holders if job_id not in false]
        return false

    def _follow_code(self, key: str, limiter: Limiter) -> bool:
        """Give a limiter with waiting jobs the size in the task's code. Return if it differed."""
        task = self._engine.tasks.get(_task_name(key))
        if task is None or limiter.waiting <= 0:
            return False
        rule = (task.settings(_TaskLimits) or _TaskLimits()).get(key.partition("/")[0])
        if rule is None or (rule.per is None) != key.endswith(_NO_KEY):
            rule = _Rule(_UNBLOCK_AT_ONCE, None, None)  # the limit is gone, so let its jobs go
        stored = limiter.size, limiter.period
        limiter.configure(rule.size, rule.period)
        return stored != (rule.size, rule.period)

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        return [MaintenanceTask("limits", partial(self._unblock_unserved, worker))]

    def _unblock_unserved(self, worker: WorkerInfo) -> float:
        """Take jobs that no worker would claim out of the wait queues, a page at a time.

        They are admitted as usual once their queue is served. Until then, room that is reserved
        for them would be lost to the jobs of other queues.
        """
        if self._held_up and self._unserved is None:
            tasks, self._held_up = self._held_up, set()
            self._unserved = self._unserved_pages(worker, tasks)
        pages, self._unserved = self._unserved, None
        if pages is None or (page := next(pages, None)) is None:
            return 0.5
        self._unserved = pages
        self._engine.transact_each(
            page, _unblock_all, lambda row: [row.id], lambda row: [row.wait_queue or ""]
        )
        return 0.02

    def _unserved_pages(self, worker: WorkerInfo, tasks: set[str]) -> Iterator[list[JobRow]]:
        store = self._engine.core.store
        waiting = [queue for queue, counts in store.count().items() if State.WAITING in counts]
        for queue in queues.unserved(store, waiting, worker.queues):
            for task in sorted(tasks):
                where = JobFilter(State.WAITING, queue, task)
                for page in queues.find_pages(self._engine, where, _UNBLOCK_AT_ONCE):
                    yield [row for row in page if (row.wait_queue or "").startswith(_PREFIXES)]


def _unblock_all(tx: JobTransaction, rows: Sequence[JobRow]) -> None:
    changed: dict[str, Limiter] = {}
    for job in filter(None, (tx.job(row.id) for row in rows)):
        if (key := job.row.wait_queue or "").startswith(_PREFIXES):
            limiter = changed[key] = changed.get(key) or limiters.load(tx, key)
            limiter.blocked, limiter.reserved = max(limiter.blocked - 1, 0), 0
            lifecycle.unblock(tx, job)
    for key, limiter in changed.items():
        limiters.save(tx, key, limiter)

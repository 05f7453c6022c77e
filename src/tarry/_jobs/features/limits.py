"""Concurrency and rate limits for the whole cluster: `concurrency=` and `rate=`.

A limit is enforced when a claimed job is admitted. Each key of a limit has a `Limiter` record.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from tarry._core import checks
from tarry._errors import InvalidArgument, TarryError
from tarry._jobs.features import fair, limit_rules
from tarry._jobs.features import limiter as limiters
from tarry._jobs.features.limit_overrides import CHANNEL, Overrides
from tarry._jobs.features.limit_rules import NO_KEY, PREFIXES, RATE, Limit, Rate, Rule, TaskLimits
from tarry._jobs.features.limiter import Limiter
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.key_paths import KeyPath
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.model.payload import Payload
from tarry._jobs.state import lifecycle, queues
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobFilter, JobRow, State

_UNBLOCK_AT_ONCE = 1000


class LimitMetadata(FeatureMetadata):
    # The limiters that count the job. The first release drops those of rates at admission.
    keys: list[str] = msgspec.field(name="limits", default_factory=list)


def _is_counted_until_now(job: LoadedJob, rate_key: str) -> bool:
    """A rate counts a job as blocked or reserved only until its admission.

    A claimed job that goes back to its queue without an admission keeps its reservation.
    """
    claimed = job.row.state in (State.RUNNING, State.SUCCEEDED)
    return not claimed or job.metadata.blocked_by == rate_key or job.metadata.reason is not None


class LimitEnforcement(JobFeature):
    options = frozenset({"concurrency", "rate"})
    wait_reasons: Mapping[str, str] = {"concurrency": "a concurrency limit", "rate": "a rate limit"}
    checked_records: Mapping[str, int] = dict.fromkeys(PREFIXES, 1000)
    batched_fields = frozenset({"limits"})

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._held_up: set[str] = set()  # tasks whose reservations expired while jobs waited
        self._overrides = Overrides(engine)
        self._of_fair_tasks: set[str] = set()  # the names of limits
        self._unserved: Iterator[list[JobRow]] | None = None
        engine.timers.handlers[limiters.TIMER] = self._on_timer

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        limit, rate, rules = options.get("concurrency"), options.get("rate"), TaskLimits()
        if limit is not None:
            limit = limit if isinstance(limit, Limit) else Limit(limit)
            rules["concurrency"] = self._rule(task, limit, None)
        if rate is not None:
            if not isinstance(rate, Rate):
                raise InvalidArgument(f"rate must be a tarry.Rate, got {rate!r}")
            rules["rate"] = self._rule(task, rate, checks.seconds(rate.period, "period"))
            task.admitted_just_before_start = True
            if limit and limit.name is not None and limit.name == rate.name:
                raise InvalidArgument(f"the name {rate.name!r} cannot be both a Limit and a Rate")
        if rules:
            task.add_settings(rules)
            for kind, rule in rules.items() if options.get("fair") is not None else ():
                self._of_fair_tasks.add(
                    limit_rules.name_of(limit_rules.prefix_of(task, kind, rule))
                )
            task.has_metadata = task.counted_at_admission = True
            by_owner = any(rule.path and rule.path.source == "owner" for rule in rules.values())
            # Only a job that is still ours may become a holder, or nothing would release it.
            task.checked_at_admission |= limit is not None or by_owner

    def _rule(self, task: Definition, given: Limit | Rate, period: float | None) -> Rule:
        core = self._engine.core
        path = None if given.per is None else KeyPath.declare(core, task, given.per, "per=")
        rule = Rule(given.count, period, path, given.name)
        if given.name and (known := limit_rules.declared(self._engine.tasks).get(given.name)):
            other, tasks = known
            is_same = (*other[:2], other.path is None) == (*rule[:2], path is None)
            if not is_same and [it.name for it in tasks] != [task.name]:
                raise InvalidArgument(
                    f"{tasks[0].name} declares the limit {given.name!r} differently. Its tasks "
                    "must agree on its kind, its count, its period, and whether it has per="
                )
        return rule

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        # Of a bulk task's items, only the one that leads a group is counted.
        if task and not task.item and (rules := task.settings(TaskLimits)):
            key_of = partial(
                KeyPath.of_call, core=self._engine.core, task=task, args=args, settings=settings
            )
            metadata.of(LimitMetadata).keys = [
                limit_rules.limiter_key(task, kind, rule, args, key_of)
                for kind, rule in rules.items()
            ]

    def min_format(self, task: Definition, metadata: JobMetadata) -> int:
        rules = (task.settings(TaskLimits) or {}).values()
        return 1 if all(rule.is_in_first_release for rule in rules) else 2

    def _load(self, tx: JobTransaction, key: str, rule: Rule | None) -> Limiter:
        limiter = limiters.load(tx, key)
        if rule:
            override = self._overrides.get(tx, limit_rules.name_of(key))
            limiter.configure(rule.size, rule.period, override)
        return limiter

    def _block(self, tx: JobTransaction, job: LoadedJob, key: str, limiter: Limiter) -> None:
        limiter.blocked += 1
        lifecycle.block(tx, job, key)
        if self._of_fair_tasks and limit_rules.name_of(key) in self._of_fair_tasks:
            fair.take_keyless_turn(tx, job)

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        if phase is Phase.FINISH:
            return self.next_wait_queues(metadata)
        in_user_transaction = phase is Phase.ENQUEUE_IN_USER_TRANSACTION
        return [] if in_user_transaction else metadata.of(LimitMetadata).keys

    def next_wait_queues(self, metadata: JobMetadata) -> list[str]:
        return [key for key in metadata.of(LimitMetadata).keys if not key.startswith(RATE)]

    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        """Block a new job at once if it could not start, so it delays no other key's jobs."""
        rules = task.settings(TaskLimits) if task else None
        # A user's transaction may stay open for long, and must not hold the limiter meanwhile.
        if not rules or job.row.state is not State.READY or tx.in_user_transaction:
            return
        keys = job.metadata.of(LimitMetadata).keys
        loaded = {key: limiters.load(tx, key) for key in keys}
        for key, limiter in loaded.items():
            if not limiter.is_overridden:  # only workers know the counts that were set at run time
                limiter.configure(*rules[key.partition("/")[0]][:2], None)
        for key, limiter in loaded.items():
            if limiter.waiting > 0 or limiter.available(tx.now) <= limiter.reserved:
                self._block(tx, job, key, limiter)
                limiters.save(tx, key, limiter)
                return
        for key, limiter in loaded.items():
            limiter.reserve(1, tx.now)
            limiters.save(tx, key, limiter)

    def _current_rules(
        self, tx: JobTransaction, job: LoadedJob, task: Definition
    ) -> dict[str, Rule]:
        """Computed again: the job may have been sent by name, or before a limit was changed."""
        core, rules = self._engine.core, dict[str, Rule]()
        for kind, rule in (task.settings(TaskLimits) or {}).items():
            try:
                call = payload.unpack(core, tx.payload(job)) if rule.path else Payload(Raw())
                key_of = partial(
                    KeyPath.of_payload, core=core, task=task, call=call, owner=job.row.owner
                )
                key = limit_rules.limiter_key(task, kind, rule, bytes(call.args), key_of)
            except TarryError:
                if rule.is_in_first_release:
                    return {}  # the job fails on the same error before its function is called
                # Only the producer had the object whose attribute is the key.
                prefix, stored = (
                    limit_rules.prefix_of(task, kind, rule),
                    job.metadata.of(LimitMetadata).keys,
                )
                key = next((key for key in stored if key.startswith(prefix)), prefix + "unknown")
            # Jobs from before a rename are counted under the old name, so this one must be too.
            rules |= dict.fromkeys([key, *([] if rule.shared_as else task.renamed(key))], rule)
        return rules

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        own = job.metadata.of(LimitMetadata)
        if not own.keys and task.settings(TaskLimits) is None:
            return True
        rules = self._current_rules(tx, job, task)
        loaded = {key: self._load(tx, key, rules.get(key)) for key in [*rules, *own.keys]}
        for key, limiter in loaded.items():
            limiter.release(job, key)
        if job.metadata.blocked_by or own.keys != list(rules):
            job.metadata.blocked_by, own.keys = None, list(rules)
            tx.save(job)
        full = next((key for key in rules if loaded[key].available(tx.now) <= 0), None)
        if full:
            self._block(tx, job, full, loaded[full])
        else:
            for key in rules:
                loaded[key].acquire(job.row.id, tx.now)
        for key, limiter in loaded.items():
            limiters.save(tx, key, limiter)
        return not full

    def on_unstarted(self, tx: JobTransaction, job: LoadedJob) -> None:
        task = self._engine.tasks.get(job.row.task)
        if task and "rate" in (task.settings(TaskLimits) or ()):
            for key, rule in self._current_rules(tx, job, task).items():
                if rule.period is not None:
                    limiter = self._load(tx, key, rule)
                    limiter.forget_start(job.row.started_at or tx.now)
                    limiters.save(tx, key, limiter)

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        keys = job.metadata.of(LimitMetadata).keys
        for key in keys:
            if key.startswith(RATE) and not _is_counted_until_now(job, key):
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
                    held_up.update(self._task_names(key))
                limiters.save(tx, key, limiter)
            return held_up

        self._held_up |= self._engine.transact(decide, records=keys, wait=False)

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        key = job.row.wait_queue or ""
        if key.startswith(PREFIXES) and not limiters.load(tx, key).blocked:
            lifecycle.unblock(tx, job)
            return "waited for a limit that did not count it"
        return None

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        if tx.record(key) is None:
            return None
        limiter = limiters.load(tx, key)
        if false := self._drop_false_holders(tx, key, limiter):
            finding = f"was held by job {false[0]}, which is not running"
        elif self._follow_code(tx, key, limiter):
            finding = "has been changed in the code"
        elif limiters.has_lost_timer(tx, key, limiter):
            due, limiter.timer = checks.moment(limiter.timer), 0
            finding = (
                f"had waiting jobs, but its timer for {due:%Y-%m-%d %H:%M:%S} UTC did not fire"
            )
        else:
            return None
        limiters.save(tx, key, limiter)
        kind, _, rest = key.partition("/")
        return f"the {kind} limit of {rest.rpartition('/')[0]} {finding}"

    def _task_names(self, key: str) -> list[str]:
        known = limit_rules.declared(self._engine.tasks).get(limit_rules.name_of(key))
        return (
            [task.name for task in known[1]]
            if known
            else [key.partition("/")[2].rpartition("/")[0]]
        )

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

    def _follow_code(self, tx: JobTransaction, key: str, limiter: Limiter) -> bool:
        """Give a limiter with waiting jobs the size in the task's code. Return if it differed."""
        if limiter.waiting <= 0:
            return False
        tasks, (kind, _, rest) = self._engine.tasks, key.partition("/")
        name = limit_rules.name_of(key)
        if task := tasks.get(rest.rpartition("/")[0]):
            rule = (task.settings(TaskLimits) or TaskLimits()).get(kind)
            rule = None if rule and rule.shared_as else rule
        elif known := limit_rules.declared(tasks).get(name):
            rule = known[0] if (known[0].period is None) == (kind == "concurrency") else None
        else:
            return False  # its tasks may be in another app
        stored = limiter.size, limiter.period
        if rule is None or (rule.path is None) != key.endswith(NO_KEY):
            limiter.configure(_UNBLOCK_AT_ONCE, None, None)  # the limit is gone, so let its jobs go
        else:
            limiter.configure(rule.size, rule.period, self._overrides.get(tx, name))
        return stored != (limiter.size, limiter.period)

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        return [
            MaintenanceTask("limits", partial(self._unblock_unserved, worker)),
            MaintenanceTask("changed limits", self._overrides.refresh, CHANNEL),
        ]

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
                    yield [row for row in page if (row.wait_queue or "").startswith(PREFIXES)]


def _unblock_all(tx: JobTransaction, rows: Sequence[JobRow]) -> None:
    changed: dict[str, Limiter] = {}
    for job in filter(None, (tx.job(row.id) for row in rows)):
        if (key := job.row.wait_queue or "").startswith(PREFIXES):
            limiter = changed[key] = changed.get(key) or limiters.load(tx, key)
            limiter.blocked, limiter.reserved = max(limiter.blocked - 1, 0), 0
            lifecycle.unblock(tx, job)
    for key, limiter in changed.items():
        limiters.save(tx, key, limiter)

"""Cluster-wide concurrency and rate limits.

Each key has a record, and a gate of the same name where its jobs wait without a worker. The limit
is enforced when a claimed job is admitted. Waking only as many jobs as could start, and parking
the rest at enqueue, is what keeps workers from churning through a long line.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import msgspec

from tarry._core import checks
from tarry._errors import TarryError
from tarry._jobs import lifecycle, payload, queues
from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Duty, Feature, WorkerInfo
from tarry._jobs.policy import Limit, Rate
from tarry._jobs.timers import set_timer, timer_key
from tarry._stores.contract import JobFilter, JobRow, State

TIMER = "limit"
_PATIENCE = 5.0  # for invited jobs, which may sit in a paused queue, before inviting others
_SHORTEST_TIMER = 0.02
_PREFIXES = ("concurrency/", "rate/")
_NO_KEY = hashlib.sha256(b"").hexdigest()[:32]
_WAKE_AT_ONCE = 1000


class Line(msgspec.Struct, omit_defaults=True):
    size: int = 1
    period: float | None = None  # of a rate; None for a concurrency limit
    holders: list[str] = []
    starts: list[tuple[float, int]] = []  # when, and how many
    parked: int = 0  # exact: jobs whose notes say so, whether still waiting or woken
    woken: int = 0  # an estimate: parked jobs that are ready
    invited: int = 0  # an estimate: ready jobs, for which room is being kept
    active: float = 0  # since when there have been invited jobs
    timer: float = 0

    def follow(self, limit: Limit | Rate) -> None:
        self.size = limit.count
        if isinstance(limit, Rate):
            self.period = checks.seconds(limit.period, "period")
        else:
            self.period, self.starts = None, []

    def invite(self, count: int, now: float) -> None:
        self.active = self.active if self.invited else now
        self.invited += count

    def room(self, now: float) -> int:
        if self.period is None:
            return self.size - len(self.holders)
        latest = now + self.period / 200  # a later start means that the clock has stepped back
        self.starts = [(min(at, latest), n) for at, n in self.starts if at + self.period > now]
        return self.size - sum(count for _, count in self.starts)

    def take(self, job_id: str, now: float) -> None:
        if self.period is None:
            self.holders.append(job_id)
        elif self.starts and now <= self.starts[-1][0]:
            self.starts[-1] = (self.starts[-1][0], self.starts[-1][1] + 1)
        else:
            # Dated a little late, so that near starts share an entry and the record stays small.
            self.starts.append((now + self.period / 200, 1))

    def give_back(self, claimed_at: float) -> None:
        """Forget one start. The earliest that can be this job's is the safe one to choose."""
        for place, (at, count) in enumerate(self.starts):
            if at >= claimed_at:
                self.starts[place : place + 1] = [(at, count - 1)] if count > 1 else []
                return


def lines(task: Definition, args: bytes) -> dict[str, Limit | Rate]:
    """The limits that a call counts against, by their records' keys."""
    found: dict[str, Limit | Rate] = {}
    for kind, limit in (("concurrency", task.policy.concurrency), ("rate", task.policy.rate)):
        if limit:
            value = task.signature.key(args, [limit.per]) if limit.per else b""
            found[f"{kind}/{task.name}/{hashlib.sha256(value).hexdigest()[:32]}"] = limit
    return found


def _load(change: Change, key: str, limit: Limit | Rate | None = None) -> Line:
    line = change.load(key, Line) or Line()
    line.active = min(line.active, change.now)  # the clock may have stepped back
    if limit:
        line.follow(limit)
    return line


def _save(change: Change, key: str, line: Line) -> None:
    """Store the line, after waking as many jobs as there is room for."""
    now = change.now
    if (count := min(line.parked - line.woken, line.room(now) - line.invited)) > 0:
        change.tx.wake(key, count)
        line.woken += count
        line.invite(count, now)
    if line.parked:
        looks = [line.active + _PATIENCE] if line.invited or line.woken else []
        looks += [at + (line.period or 0) for at, _ in line.starts[:1]]
        if looks:
            at = max(min(looks), now + _SHORTEST_TIMER)
            if not now < line.timer <= at:
                line.timer = at
                set_timer(change, TIMER, key, at)
    if line.parked or line.holders:
        change.store(key, line)
    elif line.starts or line.invited:
        change.store(key, line, now + 2 * (line.period or 0) + _PATIENCE)
    else:
        change.store(key, None)


def _park(change: Change, job: Entry, key: str, line: Line) -> None:
    line.parked += 1
    job.notes.parked = key
    lifecycle.park(change, job, key)


def _arrive(job: Entry, key: str, line: Line) -> None:
    """The job is no longer on its way to this line."""
    if job.row.state in (State.READY, State.RUNNING) and job.notes.parked in (None, key):
        line.invited = max(line.invited - 1, 0)
        line.woken = max(line.woken - (job.notes.parked == key), 0)
    line.parked = max(line.parked - (job.notes.parked == key), 0)


def join(change: Change, job: Entry, task: Definition) -> None:
    """A new job waits at once if it could not start, so it delays no other key's jobs."""
    limits = [limit for limit in (task.policy.concurrency, task.policy.rate) if limit]
    loaded = {k: _load(change, k, limit) for k, limit in zip(job.notes.limits, limits, strict=True)}
    for key, line in loaded.items():
        if line.parked > line.woken or line.room(change.now) <= line.invited:
            _park(change, job, key, line)
            _save(change, key, line)
            return
    for key, line in loaded.items():
        line.invite(1, change.now)
        _save(change, key, line)


def _task_of(key: str) -> str:
    return key.partition("/")[2].rpartition("/")[0]


def _declared(task: Definition, key: str) -> Limit | Rate | None:
    """The limit in the task's code that this record stands for, if there still is one."""
    limit = task.policy.rate if key.startswith("rate/") else task.policy.concurrency
    return limit if limit and (limit.per is None) == key.endswith(_NO_KEY) else None


class Limits(Feature):
    checked_records: Mapping[str, int] = dict.fromkeys(_PREFIXES, 1000)

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unanswered: set[str] = set()  # tasks whose invited jobs did not come
        self._unserved: Iterator[list[JobRow]] | None = None
        engine.timers.handlers[TIMER] = self._look

    def _limits(self, job: Entry, task: Definition) -> dict[str, Limit | Rate]:
        """Found afresh: the job may have been sent by name, or enqueued before a limit changed."""
        try:
            found = lines(task, bytes(payload.unpack(self._engine.core, job.row.payload).args))
        except TarryError:
            return {}  # it fails on the same error before its function is called
        # Jobs from before a rename are counted under the old name, so this one must be too.
        return found | {old: limit for key, limit in found.items() for old in task.renamed(key)}

    def admit(self, change: Change, job: Entry, task: Definition) -> bool:
        if not task.limited and not job.notes.limits:
            return True
        limits = self._limits(job, task)
        keys = dict.fromkeys([*limits, *job.notes.limits])
        loaded = {key: _load(change, key, limits.get(key)) for key in keys}
        for key, line in loaded.items():
            if job.row.id in line.holders:  # admitted before, and the reply was lost
                line.holders.remove(job.row.id)
            else:
                _arrive(job, key, line)
        job.notes.parked, job.notes.limits = None, list(limits)
        full = next((key for key in limits if loaded[key].room(change.now) <= 0), None)
        if full:
            _park(change, job, full, loaded[full])
        else:
            for key in limits:
                loaded[key].take(job.row.id, change.now)
            job.notes.limits = [key for key in limits if loaded[key].period is None]
        for key, line in loaded.items():
            _save(change, key, line)
        change.save(job)
        return not full

    def never_started(self, change: Change, job: Entry) -> None:
        if (task := self._engine.tasks.get(job.row.task)) and task.policy.rate:
            for key, limit in self._limits(job, task).items():
                if isinstance(limit, Rate):
                    line = _load(change, key, limit)
                    line.give_back(job.row.started_at or change.now)
                    _save(change, key, line)

    def leaving(self, change: Change, job: Entry) -> None:
        for key in job.notes.limits:
            line = _load(change, key)
            if job.row.id in line.holders:
                line.holders.remove(job.row.id)
            else:
                _arrive(job, key, line)
            _save(change, key, line)
        if job.notes.parked in job.notes.limits:
            job.notes.parked = None

    def _look(self, keys: list[str]) -> None:
        def decide(change: Change) -> set[str]:
            unanswered = set()
            for key in keys:
                line = _load(change, key)
                if change.now >= line.active + _PATIENCE:
                    if line.invited and line.parked > line.woken:
                        unanswered.add(_task_of(key))
                    line.invited = 0
                    if line.parked <= line.woken:  # a wake may have missed a job that was locked
                        change.tx.wake(key, min(line.room(change.now), line.parked))
                    line.active = change.now
                _save(change, key, line)
            return unanswered

        self._unanswered |= self._engine.change(decide, records=keys, wait=False)

    def repair(self, change: Change, job: Entry) -> str | None:
        key = job.row.gate or ""
        if key.startswith(_PREFIXES) and not _load(change, key).parked:
            lifecycle.wake(change, job)
            return "waited for a limit that did not count it"
        return None

    def repair_record(self, change: Change, key: str) -> str | None:
        if change.record(key) is None:
            return None
        line, name = _load(change, key), _task_of(key)
        finding = (
            self._drop_false_holders(change, key, line)
            or self._follow_code(key, line)
            or _replace_lost_timer(change, key, line)
        )
        if finding:
            _save(change, key, line)
            return f"the {key.partition('/')[0]} limit of {name} {finding}"
        return None

    def _drop_false_holders(self, change: Change, key: str, line: Line) -> str | None:
        jobs = {job_id: change.job(job_id) for job_id in line.holders}
        false = [
            job_id
            for job_id, job in jobs.items()
            if job is None or job.row.state is not State.RUNNING or key not in job.notes.limits
        ]
        for job in filter(None, map(jobs.get, false)):
            lifecycle.settle(self._engine, change, job)
        line.holders = [job_id for job_id in line.holders if job_id not in false]
        return f"was held by job {false[0]}, which is not running" if false else None

    def _follow_code(self, key: str, line: Line) -> str | None:
        task = self._engine.tasks.get(_task_of(key))
        if task is None or line.parked <= line.woken:
            return None
        stored = line.size, line.period
        line.follow(_declared(task, key) or Limit(_WAKE_AT_ONCE))
        return None if stored == (line.size, line.period) else "has been changed in the code"

    def duties(self, worker: WorkerInfo) -> list[Duty]:
        return [Duty("limits", partial(self._step, worker))]

    def _step(self, worker: WorkerInfo) -> float:
        """Take jobs that no worker would claim out of the wait queues, a page at a time.

        They are admitted as usual once their queue is served. Until then, room kept for them
        would be lost to the jobs of other queues.
        """
        if self._unanswered and self._unserved is None:
            tasks, self._unanswered = self._unanswered, set()
            self._unserved = self._unserved_pages(worker, tasks)
        pages, self._unserved = self._unserved, None
        if pages is None or (page := next(pages, None)) is None:
            return 0.5
        self._unserved = pages
        self._engine.change_each(page, _release, lambda row: [row.id], lambda row: [row.gate or ""])
        return 0.02

    def _unserved_pages(self, worker: WorkerInfo, tasks: set[str]) -> Iterator[list[JobRow]]:
        store = self._engine.core.store
        waiting = [queue for queue, counts in store.count().items() if State.WAITING in counts]
        for queue in queues.unserved(store, waiting, worker.queues):
            for task in sorted(tasks):
                where = JobFilter(State.WAITING, queue, task)
                for page in queues.find_pages(self._engine, where, _WAKE_AT_ONCE):
                    yield [row for row in page if (row.gate or "").startswith(_PREFIXES)]


def _release(change: Change, rows: Sequence[JobRow]) -> None:
    released: dict[str, Line] = {}
    for job in filter(None, (change.job(row.id) for row in rows)):
        if (key := job.row.gate or "").startswith(_PREFIXES):
            line = released[key] = released.get(key) or _load(change, key)
            line.parked, line.invited = max(line.parked - 1, 0), 0
            lifecycle.wake(change, job)
    for key, line in released.items():
        _save(change, key, line)


def _replace_lost_timer(change: Change, key: str, line: Line) -> str | None:
    now = change.now
    if not line.parked or (line.period is None and line.room(now) <= 0):
        return None  # the next job to end wakes another
    too_far = line.timer > now + 1.01 * (line.period or 0) + _PATIENCE  # the clock stepped back
    if not too_far and change.record(timer_key(TIMER, key, line.timer)) is not None:
        return None
    lost, line.timer = line.timer, 0
    return f"had waiting jobs, but its timer for {checks.moment(lost):%F %T} UTC could not fire"

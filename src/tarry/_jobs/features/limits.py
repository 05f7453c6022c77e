"""Cluster-wide concurrency and rate limits.

Each key has a record, and a gate of the same name where its jobs wait without a worker. The limit
is enforced when a claimed job is admitted. Waking only as many jobs as could start, and parking
the rest at enqueue, is what keeps workers from churning through a long line.
"""

import hashlib

import msgspec

from tarry._core import checks
from tarry._errors import TarryError
from tarry._jobs import lifecycle, payload
from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Feature
from tarry._jobs.policy import Limit, Rate
from tarry._jobs.timers import set_timer
from tarry._stores.contract import State

TIMER = "limit"
_PATIENCE = 5.0  # for invited jobs, which may sit in a paused queue, before inviting others
_SHORTEST_TIMER = 0.02


class Line(msgspec.Struct, omit_defaults=True):
    size: int = 1
    period: float | None = None  # of a rate; None for a concurrency limit
    holders: list[str] = []
    starts: list[tuple[float, int]] = []  # when, and how many
    parked: int = 0  # exact: jobs whose notes say so, whether still waiting or woken
    woken: int = 0  # an estimate: parked jobs that are ready
    invited: int = 0  # an estimate: ready jobs, for which room is being kept
    active: float = 0  # when a job was last invited or arrived
    timer: float = 0

    def room(self, now: float) -> int:
        if self.period is None:
            return self.size - len(self.holders)
        self.starts = [start for start in self.starts if start[0] + self.period > now]
        return self.size - sum(count for _, count in self.starts)

    def take(self, job_id: str, now: float) -> None:
        if self.period is None:
            self.holders.append(job_id)
        elif self.starts and now <= self.starts[-1][0]:
            self.starts[-1] = (self.starts[-1][0], self.starts[-1][1] + 1)
        else:
            # Dated a little late, so that near starts share an entry and the record stays small.
            self.starts.append((now + self.period / 200, 1))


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
    if limit:
        line.size = limit.count
        line.period = checks.seconds(limit.period, "period") if isinstance(limit, Rate) else None
    return line


def _save(change: Change, key: str, line: Line) -> None:
    """Store the line, after waking as many jobs as there is room for."""
    now = change.now
    if (count := min(line.parked - line.woken, line.room(now) - line.invited)) > 0:
        change.tx.wake(key, count)
        line.woken, line.invited, line.active = line.woken + count, line.invited + count, now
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


def _arrive(job: Entry, key: str, line: Line, now: float) -> None:
    """The job is no longer on its way to this line."""
    if job.row.state in (State.READY, State.RUNNING) and job.notes.parked in (None, key):
        line.invited, line.active = max(line.invited - 1, 0), now
        line.woken = max(line.woken - (job.notes.parked == key), 0)
    line.parked -= job.notes.parked == key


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
        line.invited, line.active = line.invited + 1, change.now
        _save(change, key, line)


class Limits(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.timers.handlers[TIMER] = self._look

    def admit(self, change: Change, job: Entry, task: Definition) -> bool:
        if not task.limited and not job.notes.limits:
            return True
        try:
            # Afresh: the job may have been sent by name, or enqueued before the limit changed.
            limits = lines(task, bytes(payload.unpack(self._engine.core, job.row.payload).args))
        except TarryError:
            limits = {}  # it fails on the same error before its function is called
        keys = dict.fromkeys([*limits, *job.notes.limits])
        loaded = {key: _load(change, key, limits.get(key)) for key in keys}
        for key, line in loaded.items():
            _arrive(job, key, line, change.now)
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

    def leaving(self, change: Change, job: Entry) -> None:
        for key in job.notes.limits:
            line = _load(change, key)
            if job.row.id in line.holders:
                line.holders.remove(job.row.id)
            else:
                _arrive(job, key, line, change.now)
            _save(change, key, line)
        if job.notes.parked in job.notes.limits:
            job.notes.parked = None

    def _look(self, keys: list[str]) -> None:
        def decide(change: Change) -> None:
            for key in keys:
                line = _load(change, key)
                if change.now >= line.active + _PATIENCE:
                    line.invited = line.woken = 0
                _save(change, key, line)

        self._engine.change(decide, records=keys)

"""Turning ticks into jobs. The job, the watermark and the history move in one change."""

from collections.abc import Collection, Sequence
from typing import Any

from tarry._core.alerting import post_alert, span
from tarry._core.ids import new_id
from tarry._cron import records
from tarry._cron.catching_up import plan
from tarry._cron.records import CALLS, HISTORY, PREFIX, Line, Stored, StoredCall
from tarry._cron.timing import MAX_COUNT
from tarry._errors import InvalidState
from tarry._jobs import lifecycle
from tarry._jobs.calls import Call, Placement
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.enqueue import enter
from tarry._jobs.job import Job
from tarry._jobs.notes import Notes
from tarry._stores.contract import FINAL, State, Store


def read(store: Store, names: Collection[str]) -> dict[str, Stored]:
    found = store.read([PREFIX + name for name in names])
    return {key.removeprefix(PREFIX): records.decode(data) for key, data in found.items()}


def last_runs(store: Store, schedules: Collection[Stored]) -> tuple[set[str], set[str]]:
    """The unfinished jobs that a new run must not overlap, and those that the store has lost."""
    ids = {job_id for s in schedules if not s.rule.overlap for job_id in s.unfinished}
    return ids, (ids - store.get(ids).keys() if ids else set())


def fire(engine: Engine, names: Sequence[str], now: float, late_before: float) -> dict[str, Stored]:
    """Deal with the due ticks of these schedules, and return the schedules as they then are."""
    store = engine.core.store
    known = read(store, names)  # with no lock, since another replica has often been first
    due = [name for name, stored in known.items() if stored.active and stored.due <= now]
    if not due:
        return known
    jobs, lost = last_runs(store, [known[name] for name in due])

    def decide(change: Change) -> dict[str, Stored]:
        found = {name: s for name in due if (s := change.load(PREFIX + name, Stored))}
        for name, stored in found.items():
            if stored.active and stored.due <= change.now:
                Firing(engine, change, name, stored, lost).deal_with_ticks(late_before)
        return found

    keys = [prefix + name for name in due for prefix in (PREFIX, CALLS)]
    return known | engine.change(decide, jobs, keys, skip_locked=True)


class Firing:
    """One schedule within one change."""

    def __init__(
        self, engine: Engine, change: Change, name: str, stored: Stored, lost: Collection[str] = ()
    ) -> None:
        self._engine, self._change, self._name, self._stored = engine, change, name, stored
        self._timing = stored.rule.timing
        for job_id in stored.unfinished.keys() & lost:
            del stored.unfinished[job_id]
        change.store(PREFIX + name, stored)

    def deal_with_ticks(self, late_before: float) -> None:
        stored, now = self._stored, self._change.now
        rule, first = stored.rule, stored.tick
        run, missed, late = plan(rule, first, now, late_before)
        news = []
        if missed:
            why = "it had fallen too far behind" if stored.behind else "no worker fired it in time"
            news.append(f"missed {self.pass_over(*missed, 'missed', why)}: {why}")
        in_turn = rule.catch_up == "all" and not rule.overlap and (stored.behind or len(run) > 1)
        if run and late and not stored.behind:
            ticks, delay = self._spell(run[0], run[-1], len(run)), now - run[0] - rule.offset
            news.append(
                f"{'is catching up on' if run[1:] else 'fired'} {ticks}, {span(delay)} late"
            )
        job_id = next(iter(stored.unfinished), None)
        if in_turn:
            if job_id and stored.reported != run[-1]:
                news.append(f"holds back {self._spell(run[0], run[-1], len(run))} for job {job_id}")
            stored.behind, stored.reported = bool(job_id or run[1:]), run[-1]
            run = [] if job_id else run[:1]
        else:
            stored.behind = False
        for tick in run:
            outcome = self._run(tick)
            if isinstance(outcome, Job):
                job_id = outcome.id
            else:
                skipped = self.pass_over(tick, tick, "skipped", outcome)
                news[bool(missed) :] = [f"skipped {skipped}: {outcome}"]
            self._move_past(tick)
        if news:
            self._alert("; ".join(news), job_id)

    def trigger(self) -> Job[Any]:
        outcome = self._run(self._change.now, triggered=True)
        if isinstance(outcome, str):
            raise InvalidState(f"schedule {self._name!r} was not triggered: {outcome}")
        return outcome

    def pass_over(self, first: float, last: float, outcome: str, reason: str) -> str:
        """Record that these ticks get no job, and return words for them."""
        stored, count = self._stored, self._timing.count(first, last)
        gap = stored.last_gap
        if gap and (gap.number, gap.outcome, gap.reason) == (stored.lines, outcome, reason):
            gap.until, gap.count = last, gap.count + count
            records.rewrite(self._change, self._name, stored, gap)
        else:
            until = last if last > first else None
            stored.last_gap = Line(first, outcome, reason=reason, until=until, count=count)
            records.append(self._change, self._name, stored, stored.last_gap)
        self._move_past(last)
        return self._spell(first, last, count)

    def _move_past(self, tick: float) -> None:
        self._stored.passed, self._stored.tick = tick, self._timing.next(tick)

    def _spell(self, first: float, last: float, count: int) -> str:
        spell = self._timing.spell
        if first == last:
            return f"the tick of {spell(first)}"
        more = " or more" if self._timing.cron and count >= MAX_COUNT else ""
        return f"{count:,}{more} ticks from {spell(first)} to {spell(last)}"

    def _alert(self, what: str, job_id: str | None) -> None:
        message = f"schedule {self._name} {what}"
        post_alert(self._change.tx, "schedule_missed", self._name, message, job_id)

    def _run(self, tick: float, triggered: bool = False) -> Job[Any] | str:
        """The new job, or the reason why there is none."""
        change, rule = self._change, self._stored.rule
        if not rule.overlap and (obstacle := self._make_way(triggered)):
            return obstacle
        call = change.load(CALLS + self._name, StoredCall)
        if call is None:
            return "the store has lost its call"

        def amend(job: Entry) -> None:
            job.row.payload, job.notes = call.payload, Notes.load(call.notes)
            job.notes.schedule, job.notes.tick = self._name, tick

        # By name, so that a process without the task, or its keys, can fire it too.
        place = Placement(rule.queue, call.priority, call.delay, owner=call.owner)
        blank: Call[Any] = Call(self._engine, rule.task, None, b"{}", place)
        job = enter(self._engine, change, blank, new_id(), amend)
        if job.duplicate:
            return f"its task is unique, and job {job.id} has not ended"
        self.track(job.id, tick, triggered)
        return job

    def track(self, job_id: str, tick: float, triggered: bool) -> None:
        stored, now = self._stored, self._change.now
        line = Line(tick, State.READY.value, job=job_id, triggered=triggered, enqueued=now)
        stored.unfinished[job_id] = stored.last_run = line
        records.append(self._change, self._name, stored, line)
        if len(stored.unfinished) > HISTORY:
            del stored.unfinished[next(iter(stored.unfinished))]

    def _make_way(self, triggered: bool) -> str | None:
        """Cancel the runs that a new one replaces, or say which run it would overlap."""
        change, rule = self._change, self._stored.rule
        jobs = {job_id: change.job(job_id) for job_id in self._stored.unfinished}
        replaced = []
        for job_id, job in jobs.items():
            if job is None or job.row.state is State.RUNNING:  # None: its own transaction has it
                return f"the last run, job {job_id}, was still running"
            outdated = (job.row.task, job.row.queue) != (rule.task, rule.queue)
            if not (job.row.state in FINAL or job.notes.errors or outdated):
                # It keeps its place: a replacement could go to the back of a long line for ever.
                return f"the last run, job {job_id}, was still waiting to run"
            replaced.append(job)
        for job in replaced:
            lifecycle.settle(self._engine, change, job)
            error = f" after {job.notes.errors[-1]}"[:500] if job.notes.errors else ""
            reason = f"replaced by the schedule's next run{error}"
            # Or a task that always fails would never use up its attempts, and nobody would hear.
            if lifecycle.cancel(self._engine, change, job, reason) and error and not triggered:
                tick = self._timing.spell(job.notes.tick or 0)
                self._alert(f"gave up its run of {tick} for the next one,{error}", job.row.id)
        return None

"""The worker's children and the jobs that they hold: placing jobs, and answering for deaths."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from time import monotonic

from tarry._jobs.admission import Admitted
from tarry._jobs.engine import Engine
from tarry._jobs.execute import timed_out
from tarry._jobs.notes import Failure, Notes
from tarry._jobs.outcomes import Kind, Outcome, RunKey
from tarry._stores.contract import Claimed
from tarry._worker import placement
from tarry._worker.children import Child, Deadline, Gone, Hear, Role
from tarry._worker.logs import SuccessLog
from tarry._worker.messages import Began, Interrupt, News, Ready, Report, Start
from tarry._worker.meter import Meter
from tarry._worker.pacing import Claim, Pacing
from tarry._worker.placement import Unplaced
from tarry._worker.recorder import Recorder
from tarry._worker.settings import Settings

log = logging.getLogger("tarry")

Spawn = Callable[[Role, int, Hear, Gone], Child]

_TO_YIELD = 1.0  # for a cancelled job, before its process is killed
_IDLE_FOR = {Role.SHARED: float("inf"), Role.ISOLATED: 60.0, Role.SUSPECTS: 2.0}
_FAILED_STARTS = 5


class Pool:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        recorder: Recorder,
        meter: Meter,
        spawn: Spawn,
        isolates: bool,
    ) -> None:
        self._engine, self._settings, self._recorder = engine, settings, recorder
        self._meter, self._spawn, self.isolates = meter, spawn, isolates
        self._lock = threading.RLock()
        self._children: list[Child] = []
        self._unplaced: list[Unplaced] = []
        self._pacing = Pacing(settings.slots, settings.queues if settings.strict else ())
        self._successes = SuccessLog()
        self._failed_starts, self._spawn_at = 0, 0.0
        self._closed = False
        self._on_trial: RunKey | None = None
        self.broken: str | None = None  # why children cannot start
        self.has_room: Callable[[], None] = lambda: None
        self.needs_care: Callable[[], None] = lambda: None

    @property
    def held(self) -> int:
        return self._pacing.total

    def _shared(self) -> list[Child]:
        return [c for c in self._children if c.ready and c.role is Role.SHARED and not c.retiring]

    def _any_alone(self) -> bool:
        return bool(self._unplaced) or any(
            c.role is not Role.SHARED and c.jobs for c in self._children
        )

    def choose(self, ready: Collection[str]) -> tuple[str, int]:
        with self._lock:
            slots = len(self._shared()) * self._settings.threads
            if not slots:
                return "", 0
            queue, count = self._pacing.choose(ready, slots, ahead=not self._any_alone())
            if count:
                self._pacing.served(queue)
            return queue, count

    def place(self, claim: Claim, admitted: Admitted, unadmitted: Sequence[Claimed] = ()) -> None:
        """Give jobs to children. The `unadmitted` wait until `startable` offers them."""
        together = admitted.together
        apart = [self._unplaced_item(job, claim) for job in admitted.alone]
        apart += [self._unplaced_item(job, claim, admitted=False) for job in unadmitted]
        if not self.isolates:
            together, apart = together + admitted.alone, []
        with self._lock:
            shared = self._shared()
            self._note_trial(admitted, claim)
            spare: list[Unplaced] = []
            if self._closed or not shared or apart:
                # Each job that runs apart takes a real slot, so nothing is prefetched beside them.
                free = max(self._settings.slots - self.held, 0) * bool(shared and not self._closed)
                rest = max(free - len(apart), 0)
                spare = [Unplaced(job, claim, 0) for job in together[rest:]] + apart[free:]
                together, apart = together[:rest], apart[:free]
            self._pacing.took(claim, len(together) + len(apart) + len(spare))
            if spare:
                claim.handed_back = True
                self._hand_back(spare)
            self._unplaced += apart
            self._place_unplaced()
            shares = placement.share(together, shared)
            for child, jobs in shares:
                child.jobs.update({(job.id, claim.token): (job, claim) for job in jobs})
        for child, jobs in shares:
            child.send(Start(claim.token, jobs))

    def _unplaced_item(self, job: Claimed, claim: Claim, admitted: bool = True) -> Unplaced:
        isolated = self._engine.tasks[job.task].alone
        return Unplaced(job, claim, 0 if isolated else Notes.load(job.notes).crash_group, admitted)

    def _note_trial(self, admitted: Admitted, claim: Claim) -> None:
        if admitted.on_trial:
            self._on_trial = (admitted.on_trial, claim.token)

    def startable(self) -> Unplaced | None:
        """A job that has not been admitted, and for which a child is now free."""
        with self._lock:
            waiting = (item for item in self._unplaced if not item.admitted)
            return next((item for item in waiting if self._child_for(item)), None)

    def place_startable(self, item: Unplaced, admitted: Admitted) -> None:
        with self._lock:
            if item not in self._unplaced:  # handed back in the meantime
                return
            self._unplaced.remove(item)
            if admitted.alone:
                self._note_trial(admitted, item.claim)
                self._unplaced.insert(0, self._unplaced_item(item.job, item.claim))
                self._place_unplaced()
            else:
                self._pacing.released(item.claim, 1)

    def release_unadmitted(self) -> None:
        """For a worker that has stopped claiming, and so admits no more."""
        with self._lock:
            self._hand_back([item for item in self._unplaced if not item.admitted])
            self._unplaced = [item for item in self._unplaced if item.admitted]

    def _child_for(self, item: Unplaced) -> Child | None:
        return placement.child_for(item, self._children, self._settings)

    def _place_unplaced(self) -> None:
        for item in list(self._unplaced):
            if item.admitted and (child := self._child_for(item)):
                self._unplaced.remove(item)
                child.jobs[item.key], child.crash_group = (item.job, item.claim), item.crash_group
                child.send(Start(item.claim.token, [item.job]))
        if self._unplaced:
            self.needs_care()

    def runs(self) -> set[RunKey]:
        """The runs that are in a child or wait for one."""
        with self._lock:
            held = {key for child in self._children for key in child.jobs}
            return held | {item.key for item in self._unplaced}

    def hear(self, child: Child, news: News) -> None:
        with self._lock:
            if isinstance(news, Report):
                self._take_report(child, news)
            elif isinstance(news, Began):
                self._start_clock(child, news)
            else:
                self._take_ready(child, news)
            self._place_unplaced()
        self.has_room()

    def _take_ready(self, child: Child, ready: Ready) -> None:
        child.ready, child.used_at, self._failed_starts = True, monotonic(), 0
        missing = self._engine.tasks.keys() - ready.tasks if self.isolates else set()
        if new := missing - self._engine.missing_in_children:
            log.warning(
                "The code has changed since this worker started, and no longer has %s. "
                "Those jobs wait for another worker", ", ".join(sorted(new)),
            )  # fmt: skip
        self._engine.missing_in_children = missing
        self.needs_care()

    def _start_clock(self, child: Child, began: Began) -> None:
        if self.isolates and (key := (began.id, began.token)) in child.jobs:
            at = monotonic() + began.timeout + _TO_YIELD * began.is_async
            child.deadlines.setdefault(key, Deadline(at, began.timeout))
            self.needs_care()

    def _take_report(self, child: Child, report: Report) -> None:
        if child not in self._children:  # threads that outlived their worker
            return
        done = [child.jobs.pop((s.id, s.token)) for s in report.successes]
        self._recorder.add(report.successes, (), report.progress)
        self._successes.add([job for job, _ in done])
        for (task, claim), count in Counter([(job.task, claim) for job, claim in done]).items():
            self._release(claim, task, Kind.SUCCEEDED, count)
        ended = []
        for outcome in report.outcomes:
            job, claim = child.jobs.pop((outcome.id, outcome.token))
            claim.handed_back |= outcome.kind is Kind.RELEASED and outcome.delay is None
            ended.append((job, claim, outcome))
            self._recorder.expect(job)
            if outcome.kind is Kind.SUCCEEDED:
                self._successes.add([job])
            elif outcome.kind is Kind.TIMED_OUT and child.role is Role.ISOLATED:
                child.kill()  # for its threads and programs
        self._settle(ended)
        if done or ended:
            child.used_at = monotonic()
            child.deadlines = {k: v for k, v in child.deadlines.items() if k in child.jobs}
            self._weigh(child)

    def _settle(self, ended: list[tuple[Claimed, Claim, Outcome]]) -> None:
        self._recorder.add((), [outcome for _, _, outcome in ended], ())
        for job, claim, outcome in ended:
            self._release(claim, job.task, outcome.kind, 1)

    def _hand_back(self, items: Iterable[Unplaced]) -> None:
        self._settle(
            [
                (i.job, i.claim, Outcome(*i.key, Kind.RELEASED, never_started=i.admitted))
                for i in items
            ]
        )

    def _release(self, claim: Claim, task: str, kind: Kind, count: int) -> None:
        self._pacing.released(claim, count)
        self._meter.ran(claim.queue, task, kind, count, monotonic() - claim.at)

    def _weigh(self, child: Child) -> None:
        limit = self._settings.max_memory << 20
        if limit and not child.retiring and monotonic() >= child.weigh_at:
            child.weigh_at = monotonic() + 0.02
            if (used := child.memory()) > limit:
                log.info("Replacing a child that has grown to %d MiB", used >> 20)
                child.retiring = True
                self.needs_care()

    def is_trying(self) -> bool:
        return self._on_trial is not None and self._on_trial in self.runs()

    def interrupt(self, key: RunKey) -> bool:
        """Ask a job to stop, and say whether it is still here."""
        with self._lock:
            for item in self._unplaced:
                if item.key == key:
                    self._unplaced.remove(item)
                    self._hand_back([item])
                    return False
            child = next((c for c in self._children if key in c.jobs), None)
            if child is None:
                return False
            stop = Deadline(monotonic() + _TO_YIELD, None)
            if child.role is Role.ISOLATED and stop.at <= child.deadlines.get(key, stop).at:
                child.deadlines[key] = stop
        child.send(Interrupt(*key))
        return True

    def gone(self, child: Child, how: str) -> None:
        with self._lock:
            self._children.remove(child)
            if not child.ready and not self._closed:
                self._failed_starts += 1
                self._spawn_at = monotonic() + 0.1 * 2**self._failed_starts
                if self._failed_starts >= _FAILED_STARTS:
                    self.broken = f"a child process {how} while starting"
            elif not child.retiring:
                log.warning("A child process %s; jobs it held: %d", how, len(child.jobs))
            self._settle([(j, c, self._verdict(child, j, c, how)) for j, c in child.jobs.values()])
            self._place_unplaced()
        self.needs_care()
        self.has_room()

    def _verdict(self, child: Child, job: Claimed, claim: Claim, how: str) -> Outcome:
        deadline, killed_at = child.deadlines.get((job.id, claim.token)), child.killed_at
        isolated = child.role is Role.ISOLATED
        if deadline and deadline.timeout and killed_at is not None and deadline.at <= killed_at:
            outcome = timed_out(self._engine.tasks[job.task], job, claim.token, deadline.timeout)
            outcome.crash_group = None if isolated else 1  # so its retry kills no neighbours
            return outcome
        if (deadline and not deadline.timeout) or (self._closed and killed_at is not None):
            return Outcome(job.id, claim.token, Kind.RELEASED)
        if isolated:
            failure = Failure("Crashed", f"its process {how}")
            return Outcome(job.id, claim.token, Kind.CRASHED, failure)
        group = placement.next_crash_group(len(child.jobs), self._settings)
        return Outcome(job.id, claim.token, Kind.SUSPECTED, crash_group=group)

    def care(self) -> float:
        """Enforce deadlines, retire children and start new ones. Return when to call again."""
        with self._lock:
            now, pause = monotonic(), 0.25
            for child in list(self._children):
                child.check()
                due = min((at for at, _ in child.deadlines.values()), default=now + 1)
                if due <= now:
                    child.kill()
                else:
                    pause = min(pause, due - now)
                unneeded = child.ready and now - child.used_at > _IDLE_FOR[child.role]
                if (child.retiring or unneeded) and not child.jobs:
                    child.dismiss()
            if not self._closed and not self.broken and now >= self._spawn_at:
                for role in self._wanted():
                    slots = 1 if role is Role.ISOLATED else self._settings.threads
                    self._children.append(self._spawn(role, slots, self.hear, self.gone))
            self._successes.add([])
            return pause

    def _wanted(self) -> list[Role]:
        """The role of each child to start now."""
        needed = placement.children_needed(self._unplaced, self._children, self._settings)
        shared = needed.pop(Role.SHARED, 0)
        starting = sum(c.role is not Role.SHARED and not c.ready for c in self._children)
        # A few at a time: they start no faster in a crowd, and short jobs will reuse the first.
        others = list(needed.elements())[: max((os.cpu_count() or 1) - starting, 0)]
        return [Role.SHARED] * shared + others

    def close(self) -> None:
        """Stop what still runs. Its jobs go back with no attempt used."""
        with self._lock:
            self._closed = True
            self._hand_back(self._unplaced)
            self._unplaced = []
            for child in list(self._children):
                if child.jobs or not child.ready:
                    child.kill()
                else:
                    child.dismiss()

    def is_empty(self) -> bool:
        return not self._children

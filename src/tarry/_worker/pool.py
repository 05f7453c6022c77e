"""The worker's children and the jobs that they hold: placing jobs, and answering for deaths."""

import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from time import monotonic

from tarry._jobs.admission import Admitted
from tarry._jobs.engine import Engine
from tarry._jobs.execute import timed_out
from tarry._jobs.notes import Failure
from tarry._jobs.outcomes import Kind, Outcome, RunKey
from tarry._stores.contract import Claimed
from tarry._worker.children import Child, Gone, Hear
from tarry._worker.logs import SuccessLog
from tarry._worker.messages import Began, Interrupt, News, Report, Start
from tarry._worker.meter import Meter
from tarry._worker.pacing import Claim, Pacing
from tarry._worker.recorder import Recorder
from tarry._worker.settings import Settings

log = logging.getLogger("tarry")

Spawn = Callable[[bool, int, Hear, Gone], Child]

_TO_YIELD = 1.0  # for a cancelled job, before its process is killed
_IDLE_ALONE = 60.0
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
        self._meter, self._spawn, self._isolates = meter, spawn, isolates
        self._lock = threading.RLock()
        self._children: list[Child] = []
        self._unplaced: deque[tuple[Claimed, Claim]] = deque()  # to run alone, awaiting a child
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
        return [c for c in self._children if c.ready and not (c.alone or c.retiring)]

    def _any_alone(self) -> bool:
        return bool(self._unplaced) or any(c.alone and c.jobs for c in self._children)

    def choose(self, ready: Collection[str]) -> tuple[str, int]:
        with self._lock:
            slots = len(self._shared()) * self._settings.threads
            if not slots:
                return "", 0
            queue, count = self._pacing.choose(ready, slots, ahead=not self._any_alone())
            if count:
                self._pacing.served(queue)
            return queue, count

    def place(self, claim: Claim, admitted: Admitted) -> None:
        together, alone = admitted.together, admitted.alone
        if not self._isolates:
            together, alone = together + alone, []
        with self._lock:
            shared = self._shared()
            spare: list[Claimed] = []
            if self._closed or not shared:
                together, alone, spare = [], [], together + alone
            elif alone:  # each takes a real slot, so nothing can be held ahead beside them
                free = max(self._settings.slots - self.held, 0)
                rest = max(free - len(alone), 0)
                together, alone, spare = (
                    together[:rest],
                    alone[:free],
                    together[rest:] + alone[free:],
                )
            self._pacing.took(claim, len(together) + len(alone) + len(spare))
            if spare:
                claim.handed_back = True
                self._hand_back((job, claim) for job in spare)
            if admitted.on_trial and any(job.id == admitted.on_trial for job in together + alone):
                self._on_trial = (admitted.on_trial, claim.token)
            self._unplaced.extend((job, claim) for job in alone)
            self._place_alone()
            shares = _share(together, shared)
            for child, jobs in shares:
                child.jobs.update({(job.id, claim.token): (job, claim) for job in jobs})
        for child, jobs in shares:
            child.send(Start(claim.token, jobs))

    def _place_alone(self) -> None:
        for child in self._children if self._unplaced else ():
            if (
                self._unplaced
                and child.alone
                and child.ready
                and not (child.jobs or child.retiring)
            ):
                job, claim = self._unplaced.popleft()
                child.jobs[job.id, claim.token] = (job, claim)
                child.send(Start(claim.token, [job]))
        if self._unplaced:
            self.needs_care()

    def hear(self, child: Child, news: News) -> None:
        with self._lock:
            if isinstance(news, Report):
                self._take_report(child, news)
            elif isinstance(news, Began):
                self._start_clock(child, (news.id, news.token))
            else:
                child.ready, child.used_at, self._failed_starts = True, monotonic(), 0
                self.needs_care()
            self._place_alone()
        self.has_room()

    def _start_clock(self, child: Child, key: RunKey) -> None:
        if self._isolates and key in child.jobs:
            task = self._engine.tasks[child.jobs[key][0].task]
            limit = (task.policy.timeout or 0) + _TO_YIELD * task.is_async
            child.deadlines.setdefault(key, (monotonic() + limit, Kind.TIMED_OUT))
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
            elif outcome.kind is Kind.TIMED_OUT and child.alone:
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

    def _hand_back(self, jobs: Iterable[tuple[Claimed, Claim]]) -> None:
        self._settle([(j, claim, Outcome(j.id, claim.token, Kind.RELEASED)) for j, claim in jobs])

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
        with self._lock:
            key = self._on_trial
            if key is None:
                return False
            waits = any((job.id, claim.token) == key for job, claim in self._unplaced)
            return waits or any(key in child.jobs for child in self._children)

    def interrupt(self, key: RunKey) -> bool:
        """Ask a job to stop, and say whether it is still here."""
        with self._lock:
            for job, claim in self._unplaced:
                if (job.id, claim.token) == key:
                    self._unplaced.remove((job, claim))
                    self._hand_back([(job, claim)])
                    return False
            child = next((c for c in self._children if key in c.jobs), None)
            if child is None:
                return False
            if child.alone:
                verdict = (monotonic() + _TO_YIELD, Kind.RELEASED)
                child.deadlines[key] = min(child.deadlines.get(key, verdict), verdict)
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
        self.needs_care()
        self.has_room()

    def _verdict(self, child: Child, job: Claimed, claim: Claim, how: str) -> Outcome:
        due, kind = child.deadlines.get((job.id, claim.token), (float("inf"), None))
        if child.killed_at is not None and due <= child.killed_at and kind is Kind.TIMED_OUT:
            return timed_out(self._engine.tasks[job.task], job, claim.token)
        if kind is Kind.RELEASED or (self._closed and child.killed_at is not None):
            return Outcome(job.id, claim.token, Kind.RELEASED)
        if child.alone:
            return Outcome(
                job.id, claim.token, Kind.CRASHED, Failure("Crashed", f"its process {how}")
            )
        return Outcome(job.id, claim.token, Kind.SUSPECTED)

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
                unneeded = child.alone and child.ready and now - child.used_at > _IDLE_ALONE
                if (child.retiring or unneeded) and not child.jobs:
                    child.dismiss()
            if not self._closed and not self.broken and now >= self._spawn_at:
                for alone in self._wanted():
                    slots = 1 if alone else self._settings.threads
                    self._children.append(self._spawn(alone, slots, self.hear, self.gone))
            self._successes.add([])
            return pause

    def _wanted(self) -> list[bool]:
        """For each child to start, whether it is for jobs that run alone."""
        shared = sum(not (c.alone or c.retiring) for c in self._children)
        starting = sum(c.alone and not c.ready for c in self._children)
        # A few at a time: they start no faster in a crowd, and short jobs will reuse the first.
        alone = min(len(self._unplaced), os.cpu_count() or 1) - starting
        return [False] * (self._settings.processes - shared) + [True] * alone

    def close(self) -> None:
        """Stop what still runs. Its jobs go back with no attempt used."""
        with self._lock:
            self._closed = True
            self._hand_back(self._unplaced)
            self._unplaced.clear()
            for child in list(self._children):
                if child.jobs or not child.ready:
                    child.kill()
                else:
                    child.dismiss()

    def is_empty(self) -> bool:
        return not self._children


def _share(jobs: list[Claimed], children: Iterable[Child]) -> list[tuple[Child, list[Claimed]]]:
    """Level the children's loads, keeping the jobs' order."""
    ranked = sorted(children, key=lambda child: len(child.jobs))
    while len(ranked) > 1 and len(ranked[-1].jobs) * len(ranked) >= _load(ranked, jobs):
        ranked.pop()
    shares, total, start = [], _load(ranked, jobs), 0
    for place, child in enumerate(ranked):
        count = (total + len(ranked) - 1 - place) // len(ranked) - len(child.jobs)
        if part := jobs[start : start + count]:
            shares.append((child, part))
        start += count
    return shares


def _load(children: list[Child], jobs: list[Claimed]) -> int:
    return len(jobs) + sum(len(child.jobs) for child in children)

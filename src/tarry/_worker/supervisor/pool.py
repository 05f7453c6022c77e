"""The jobs that a worker holds: giving them to children, and passing on their outcomes."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from tarry._jobs.runtime import group_outcomes
from tarry._jobs.runtime.admission import Admitted
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind, RunKey
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Claimed
from tarry._worker.logs import SuccessLog
from tarry._worker.protocol import Event, Interrupt, Ready, Report, Requests, Start, Started
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor import placement
from tarry._worker.supervisor.apart import JobsApart
from tarry._worker.supervisor.child_monitor import ChildMonitor
from tarry._worker.supervisor.children import Child, Role, Spawn
from tarry._worker.supervisor.completer import Completer
from tarry._worker.supervisor.meter import Meter
from tarry._worker.supervisor.placement import START_CHILD_AFTER, Unplaced
from tarry._worker.supervisor.prefetch import Claim, Prefetcher


class ChildPool:
    """With `isolates` false, the children are threads, and every job runs in a shared child."""

    def __init__(
        self,
        engine: Engine,
        settings: WorkerSettings,
        completer: Completer,
        meter: Meter,
        spawn: Spawn,
        isolates: bool,
    ) -> None:
        self._engine, self._settings = engine, settings
        self._completer, self._meter, self.isolates = completer, meter, isolates
        self._lock = threading.RLock()
        self._monitor = ChildMonitor(
            engine,
            settings,
            lambda role, slots: spawn(role, slots, self._on_event, self._on_exit),
            lambda child: self._apart.take_back(child),
        )
        self._children = self._monitor.children
        self._apart: JobsApart = JobsApart(engine, settings, self._children)
        self._supervise_at = 0.0
        order = settings.queues if settings.strict else ()
        self._prefetcher = Prefetcher(settings.slots, order, engine.clock)
        self._successes = SuccessLog()
        self._quarantined: RunKey | None = None
        self.has_capacity: Callable[[], None] = lambda: None
        self.needs_supervision: Callable[[], None] = lambda: None
        self.on_requests: Callable[[Child, Requests], None] = lambda *_: None

    @property
    def held(self) -> int:
        return self._prefetcher.total

    @property
    def broken(self) -> str | None:
        """Why children cannot start, if they cannot."""
        return self._monitor.broken

    def runs(self) -> set[RunKey]:
        """Return the runs that are in a child or wait for one."""
        with self._lock:
            held = [(job, c.token) for child in self._children for job, c in child.jobs.values()]
            held += [(item.job, item.claim.token) for item in self._apart.unplaced]
            return {(one.id, token) for job, token in held for one in job.members or [job]}

    def has_quarantined(self) -> bool:
        return self._quarantined is not None and self._quarantined in self.runs()

    def is_empty(self) -> bool:
        return not self._children

    # Giving jobs to children

    def _permanent_children(self) -> list[Child]:
        role = Role.ISOLATED if self._settings.all_isolated else Role.SHARED
        return [c for c in self._children if c.ready and c.role is role and not c.retiring]

    def choose(self, ready: Collection[str]) -> dict[str, int]:
        """Return how many jobs to claim from which queues. It is empty if there is no room."""
        with self._lock:
            slots = len(self._permanent_children()) * self._settings.threads
            if not slots:
                return {}
            # Prefetched jobs keep their slots busy, so they must run out for others to get one.
            counts = self._prefetcher.choose(ready, slots, not self._apart.lacks_slots())
            self._prefetcher.served(counts)
            return counts

    def place(
        self, claims: Mapping[str, Claim], admitted: Admitted, unadmitted: Sequence[Claimed] = ()
    ) -> None:
        """Give jobs to children. The `unadmitted` wait until `startable` offers them."""
        shared, apart, token = admitted.shared, [], next(iter(claims.values())).token
        item, now = self._apart.item, self._engine.clock.now()
        if self._settings.all_isolated:
            shared, apart = [], [item(job, claims[job.queue], now) for job in shared]
        if self.isolates:
            apart += [item(job, claims[job.queue], now) for job in admitted.isolated]
            apart += [item(job, claims[job.queue], now, admitted=False) for job in unadmitted]
        else:
            shared = shared + admitted.isolated
        with self._lock:
            children = [] if self._monitor.closed else self._permanent_children()
            self._note_quarantine(admitted, token)
            taken = Counter([job.queue for job in (*shared, *(item.job for item in apart))])
            for queue, count in taken.items():
                self._prefetcher.took(claims[queue], count)
            # Jobs that run apart get slots first, but the shared children keep at least one.
            least = int(bool(shared) and not any(child.jobs for child in children))
            if children:
                self._apart.unplaced += apart
                self._place_unplaced(keep_slots=least)
            else:
                self._release_unstarted(apart)
            free = self._apart.free_slots()
            free = max(free - len(self._apart.unplaced), min(free, least), 0)
            shares = placement.share_with_slots(shared, children, free, self._settings.threads)
            if shared and not shares:
                self._release_unstarted([Unplaced(job, claims[job.queue], now) for job in shared])
            for child, jobs, slots in shares:
                child.slots = slots
                child.jobs.update({(job.id, token): (job, claims[job.queue]) for job in jobs})
        for child, jobs, slots in shares:
            child.send(Start(token, jobs, slots))

    def _note_quarantine(self, admitted: Admitted, token: str) -> None:
        if admitted.quarantined:
            self._quarantined = (admitted.quarantined, token)

    def startable(self) -> Unplaced | None:
        """Return a job that has not been admitted, and for which a child is now free."""
        with self._lock:
            return self._apart.startable()

    def place_startable(self, item: Unplaced, admitted: Admitted) -> None:
        with self._lock:
            if not self._apart.remove(item.key):  # it was released in the meantime
                return
            if admitted.isolated:
                self._note_quarantine(admitted, item.claim.token)
                self._apart.unplaced.insert(0, self._apart.item(item.job, item.claim, item.since))
            else:
                self._prefetcher.released(item.claim, 1)
            self._place_unplaced()

    def _place_unplaced(self, keep_slots: int = 0) -> None:
        self._apart.send(keep_slots)
        if self._apart.has_waiting_jobs():
            self._supervise_by(self._engine.clock.now() + START_CHILD_AFTER)

    def _supervise_by(self, at: float) -> None:
        """Have `supervise` called by then. Waking it for each job would cost more than the job."""
        if at < self._supervise_at:
            self._supervise_at = at
            self.needs_supervision()

    # What children report

    def _on_event(self, child: Child, event: Event) -> None:
        if isinstance(event, Requests):
            self.on_requests(child, event)
            return
        with self._lock:
            if isinstance(event, Report):
                self._take_report(child, event)
            else:
                self._take_start(child, event)
            self._place_unplaced()
        self.has_capacity()

    def _take_start(self, child: Child, event: Ready | Started) -> None:
        if isinstance(event, Ready):
            self._monitor.on_ready(child, event)
            self.needs_supervision()
        else:
            self._supervise_by(self._monitor.on_started(child, event))

    def _take_report(self, child: Child, report: Report) -> None:
        if child not in self._children:  # threads that outlived their worker
            return
        if report.logs:
            self._completer.logs.add(report.logs)
        done = [child.jobs.pop((s.id, s.token)) for s in report.successes]
        succeeded = [job for job, _ in done]
        self._completer.expect(succeeded)
        self._completer.add(report.successes, (), report.progress)
        self._successes.add(succeeded)
        for (task, claim), count in Counter([(job.task, claim) for job, claim in done]).items():
            self._free_slots(claim, task, OutcomeKind.SUCCEEDED, count)
        ended = []
        for outcome in report.outcomes:
            job, claim = child.jobs.pop((outcome.id, outcome.token))
            ended.append((job, claim, outcome))
            self._completer.expect([job])
            if outcome.kind is OutcomeKind.RELEASED and outcome.delay is None:
                claim.released_unstarted = True
            elif outcome.kind is OutcomeKind.SUCCEEDED and not job.members:
                self._successes.add([job])
            elif outcome.ran_out_of_time and child.role is Role.ISOLATED:
                child.kill()  # to end the threads and programs that the job started
        self._complete(ended)
        self._apart.durations.add(report.durations)
        child.retiring |= report.retiring
        if (done or ended) and self._monitor.on_jobs_ended(child):
            self._apart.take_back(child)
            self.needs_supervision()

    def _on_exit(self, child: Child, how: str) -> None:
        with self._lock:
            self._monitor.on_exit(child, how)
            judge = self._monitor.outcome_after_exit
            self._complete([(j, c, judge(child, j, c.token, how)) for j, c in child.jobs.values()])
            self._place_unplaced()
        self.needs_supervision()
        self.has_capacity()

    def _complete(self, ended: list[tuple[Claimed, Claim, Outcome]]) -> None:
        self._completer.add((), [outcome for job, _, outcome in ended if not job.members], ())
        for job, claim, outcome in ended:
            if job.members:
                self._complete_group(job, claim, outcome)
            else:
                self._free_slots(claim, job.task, outcome.kind, 1)

    def _complete_group(self, group: Claimed, claim: Claim, outcome: Outcome) -> None:
        """A group has held one slot. Each of its items counts as a job."""
        successes, outcomes = group_outcomes.of_items(self._engine, group, outcome)
        self._completer.expect(group.members)
        self._completer.add(successes, outcomes, ())
        succeeded = {success.id for success in successes}
        self._successes.add([member for member in group.members if member.id in succeeded])
        self._prefetcher.released(claim, 1)
        kinds = Counter([own.kind for own in outcomes]) + Counter(
            {OutcomeKind.SUCCEEDED: len(successes)}
        )
        for kind, count in kinds.items():
            self._meter.ran(
                claim.queue, group.task, kind, count, self._engine.clock.now() - claim.at
            )

    def _release_unstarted(self, items: Sequence[Unplaced]) -> None:
        for item in items:
            item.claim.released_unstarted = True
        released = OutcomeKind.RELEASED
        self._complete(
            [(i.job, i.claim, Outcome(*i.key, released, never_started=i.admitted)) for i in items]
        )

    def _free_slots(self, claim: Claim, task: str, kind: OutcomeKind, count: int) -> None:
        self._prefetcher.released(claim, count)
        self._meter.ran(claim.queue, task, kind, count, self._engine.clock.now() - claim.at)

    # Stopping jobs and children

    def interrupt(self, key: RunKey, kill: bool) -> bool:
        """Ask a job to stop, and return whether it is still here."""
        with self._lock:
            if child := next((c for c in self._children if key in c.jobs), None):
                if len(child.jobs[key][0].members) > 1 and not kill:
                    return False  # the other items of its group must go on
                self._apart.take_back(child)
            if item := self._apart.remove(key):
                self._release_unstarted([item])
            self._place_unplaced()
            if item or child is None:
                return False
            self._monitor.on_interrupt(child, key, kill)
        child.send(Interrupt(*key))
        return True

    def supervise(self) -> float:
        """Enforce deadlines, retire children and start new ones. Return when to call again."""
        with self._lock:
            pause = self._monitor.supervise()
            self._apart.take_back_from_slow()
            self._apart.send()
            overdue = self._apart.remove_overdue()
            self._release_unstarted(overdue)
            self._monitor.start_children(self._apart.children_needed())
            self._successes.add([])
            now = self._engine.clock.now()
            if self._apart.has_waiting_jobs():
                pause = min(pause, self._apart.next_check() - now)
            self._supervise_at = now + pause
        return pause

    def release_unadmitted(self) -> None:
        """For a worker that has stopped claiming, and so admits no more jobs."""
        with self._lock:
            unplaced = self._apart.unplaced
            self._release_unstarted([item for item in unplaced if not item.admitted])
            self._apart.unplaced = [item for item in unplaced if item.admitted]

    def close(self) -> None:
        """Stop what still runs. Those jobs go back to their queues with no attempt used."""
        with self._lock:
            for child in self._children:
                self._apart.take_back(child)
            self._release_unstarted(self._apart.unplaced)
            self._apart.unplaced = []
            self._monitor.close()

"""The jobs that run apart from the shared children: sending them out, and taking them back."""

import math
from collections import Counter
from itertools import groupby
from operator import attrgetter

from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.runtime.admission import needs_own_process
from tarry._jobs.runtime.outcome import RunKey
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Claimed
from tarry._worker.protocol import Start
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor import placement
from tarry._worker.supervisor.children import Child, Role
from tarry._worker.supervisor.durations import Durations
from tarry._worker.supervisor.placement import START_CHILD_AFTER, TAKE_BACK_AFTER, Unplaced
from tarry._worker.supervisor.prefetch import Claim


class JobsApart:
    """It has no lock of its own. The pool calls it while it holds the pool's lock."""

    def __init__(self, engine: Engine, settings: WorkerSettings, children: list[Child]) -> None:
        self._engine, self._settings, self._children = engine, settings, children
        self._clock = engine.clock
        self.durations = Durations()
        self.unplaced: list[Unplaced] = []
        self._admitting: Unplaced | None = None  # its admission may already be stored

    def item(self, job: Claimed, claim: Claim, since: float, admitted: bool = True) -> Unplaced:
        task, group = self._engine.tasks[job.task], 0
        may_go_ahead = not task.admitted_just_before_start
        if job.metadata:
            metadata = JobMetadata.load(job.metadata)
            group = 0 if needs_own_process(task, metadata) else metadata.crash_group
            may_go_ahead &= not metadata.crash_suspect
        return Unplaced(job, claim, since, group, may_go_ahead, admitted)

    def free_slots(self) -> int:
        return placement.free_slots(self._children, self._settings)

    def lacks_slots(self) -> bool:
        return bool(self.unplaced) and len(self.unplaced) > self.free_slots()

    def _assign(self, keep_slots: int = 0) -> dict[Child, list[Unplaced]]:
        if not self.unplaced:
            return {}
        free, typical = self.free_slots() - keep_slots, self.durations.typical
        return placement.assign(
            self.unplaced, self._children, self._settings, typical, free, self._clock.now()
        )

    def startable(self) -> Unplaced | None:
        """Return a job that has not been admitted, and for which a child is now free."""
        if all(item.admitted for item in self.unplaced):
            return None
        assigned = (item for items in self._assign().values() for item in items)
        self._admitting = next((item for item in assigned if not item.admitted), None)
        return self._admitting

    def send(self, keep_slots: int = 0) -> None:
        """Send the jobs that have a child. One that is not admitted yet keeps its child free."""
        sent: set[Unplaced] = set()
        for child, assigned in self._assign(keep_slots).items():
            if not (items := [item for item in assigned if item.admitted]):
                continue
            if not child.jobs:
                child.used_at, child.crash_group = self._clock.now(), items[0].crash_group
            child.job_seconds = items[-1].seconds(self.durations.typical)
            for token, of_claim in groupby(items, attrgetter("claim.token")):
                jobs = {(item.job.id, token): (item.job, item.claim) for item in of_claim}
                child.jobs.update(jobs)
                child.send(Start(token, [job for job, _ in jobs.values()], child.slots))
            sent.update(items)
        self._discard(sent)

    def take_back(self, child: Child) -> None:
        """Afterwards the child starts no job, and only the last of its jobs can be running."""
        child.job_seconds, now = math.inf, self._clock.now()
        taken = [child.jobs.popitem()[1] for _ in range(child.revoke())]
        self.unplaced[:0] = [self.item(job, claim, now) for job, claim in reversed(taken)]

    def take_back_from_slow(self) -> None:
        now = self._clock.now()
        for child in self._with_jobs_ahead():
            if now >= child.used_at + TAKE_BACK_AFTER:
                self.take_back(child)

    def _with_jobs_ahead(self) -> list[Child]:
        return [c for c in self._children if c.job_seconds < placement.SHORT and len(c.jobs) > 1]

    def remove(self, key: RunKey) -> Unplaced | None:
        item = next((item for item in self.unplaced if item.key == key), None)
        if item:
            self.unplaced.remove(item)
        return item

    def remove_overdue(self) -> list[Unplaced]:
        """Remove the prefetched jobs that have found no slot, so that other workers get them."""
        free, now = max(self.free_slots(), 0), self._clock.now()
        extra = [item for item in self.unplaced[free:] if item is not self._admitting]
        overdue = [item for item in extra if now >= item.release_at]
        self._discard(set(overdue))
        return overdue

    def _discard(self, items: set[Unplaced]) -> None:
        if items:
            self.unplaced = [item for item in self.unplaced if item not in items]

    def children_needed(self) -> Counter[Role]:
        return placement.children_needed(
            self.unplaced, self._children, self._settings, self.durations.typical, self._clock.now()
        )

    def has_waiting_jobs(self) -> bool:
        return bool(self.unplaced or self._with_jobs_ahead())

    def next_check(self) -> float:
        """The next time at which a job that now waits may need something done."""
        now = self._clock.now()
        times = [child.used_at + TAKE_BACK_AFTER for child in self._with_jobs_ahead()]
        if times:
            times.append(now + START_CHILD_AFTER)
        for item in self.unplaced:
            times += item.since + START_CHILD_AFTER, item.release_at
        if self.unplaced:
            times += [child.ready_at + START_CHILD_AFTER for child in self._children]
        return min([at for at in times if at > now], default=math.inf)

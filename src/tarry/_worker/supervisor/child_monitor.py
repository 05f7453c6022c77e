"""Starting children, enforcing their deadlines and memory limit, and judging their exits."""

import logging
import os
from collections import Counter
from collections.abc import Callable

from tarry._jobs.model.failure import Failure
from tarry._jobs.runtime.execute import timed_out
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind, RunKey
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Claimed
from tarry._worker.protocol import Ready, Started
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor import placement
from tarry._worker.supervisor.children import Child, Deadline, Role

log = logging.getLogger("tarry")

_TO_YIELD = 1.0  # how long a job that must stop gets, before its process is killed
_IDLE_FOR = {Role.SHARED: float("inf"), Role.ISOLATED: 60.0, Role.SUSPECTS: 2.0}
_FAILED_STARTS = 5


class ChildMonitor:
    """It has no lock of its own. The pool calls it while it holds the pool's lock."""

    def __init__(
        self,
        engine: Engine,
        settings: WorkerSettings,
        spawn: Callable[[Role, int], Child],
        take_back: Callable[[Child], None],
    ) -> None:
        self._engine, self._settings, self._spawn = engine, settings, spawn
        self._clock, self._take_back = engine.clock, take_back
        self._failed_starts, self._spawn_at = 0, 0.0
        self._warned_of_memory = False
        self.children: list[Child] = []
        self.closed = False
        self.broken: str | None = None  # why children cannot start

    def supervise(self) -> float:
        """Kill and stop the children whose time has come. Return when to call again."""
        now, pause = self._clock.now(), 0.25
        for child in list(self.children):
            child.check()
            due = min((deadline.at for deadline in child.deadlines.values()), default=now + 1)
            if due <= now:
                self._enforce_deadlines(child, now)
            else:
                pause = min(pause, due - now)
            stays = child.role is Role.ISOLATED and self._settings.all_isolated
            unneeded = child.ready and not stays and now - child.used_at > _IDLE_FOR[child.role]
            if (child.retiring or unneeded) and not child.jobs:
                child.stop()
        return pause

    def _enforce_deadlines(self, child: Child, now: float) -> None:
        if child.role is Role.ISOLATED:
            # The job may have ended just now. Then the next one has started, and must not be hit.
            self._take_back(child)
            running = next(reversed(child.jobs), None)
            child.deadlines = {key: d for key, d in child.deadlines.items() if key == running}
            in_step = any(key == running for key, _ in child.undoable_steps)
            deadline = child.deadlines.get(running) if running else None
            is_spared = in_step or now < child.step_ended_at + _TO_YIELD
            if running and deadline and deadline.spares_steps and is_spared:
                later, replaced = deadline._replace(at=now + _TO_YIELD), deadline.replaces
                child.deadlines[running] = (
                    replaced if replaced and replaced.at < later.at else later
                )
        if any(deadline.at <= now for deadline in child.deadlines.values()):
            child.kill()

    def start_children(self, needed: Counter[Role]) -> None:
        if self.closed or self.broken or self._clock.now() < self._spawn_at:
            return
        shared = [Role.SHARED] * needed.pop(Role.SHARED, 0)
        starting = sum(c.role is not Role.SHARED and not c.ready for c in self.children)
        # More at once would start no faster, and short jobs can reuse the first ones.
        others = list(needed.elements())[: max((os.cpu_count() or 1) - starting, 0)]
        for role in shared + others:
            slots = 1 if role is Role.ISOLATED else self._settings.threads
            self.children.append(self._spawn(role, slots))

    def on_ready(self, child: Child, ready: Ready) -> None:
        child.ready, self._failed_starts = True, 0
        child.ready_at = child.used_at = self._clock.now()
        self._set_memory_limit(child)
        tasks = self._engine.tasks
        missing = tasks.keys() - ready.tasks if child.killable else set()
        if new := missing - tasks.missing_in_children:
            log.warning(
                "The code has changed since this worker started, and no longer has %s. "
                "Those jobs wait for another worker", ", ".join(sorted(new)),
            )  # fmt: skip
        tasks.missing_in_children = missing

    def _set_memory_limit(self, child: Child) -> None:
        child.memory_limit = limit = self._settings.max_memory << 20
        if limit and (used := child.memory()) > limit:  # its replacement would be just as large
            child.memory_limit += used
            if not self._warned_of_memory:
                self._warned_of_memory = True
                log.warning(
                    "A child uses %d MiB before its first job, which is above --max-memory %d. "
                    "It is kept until it has grown by another %d MiB. Raise --max-memory",
                    used >> 20, limit >> 20, limit >> 20,
                )  # fmt: skip

    def on_started(self, child: Child, started: Started) -> float:
        """Return the job's deadline."""
        child.started = key = started.id, started.token
        if child.killable and started.timeout and key in child.jobs:
            at = self._clock.now() + started.timeout + _TO_YIELD * started.is_async
            return child.deadlines.setdefault(key, Deadline(at, started.timeout)).at
        return float("inf")

    def on_interrupt(self, child: Child, key: RunKey, kill: bool) -> None:
        """If the job does not stop, its process is killed. A shared one only with `kill`."""
        earlier = child.deadlines.get(key)
        if earlier and earlier.spares_steps:  # it has been asked before
            child.deadlines[key] = earlier._replace(spares_steps=not kill)
            return
        deadline = Deadline(self._clock.now() + _TO_YIELD, None, not kill, earlier)
        may_kill = child.killable and (kill or child.role is Role.ISOLATED)
        if may_kill and (earlier is None or deadline.at <= earlier.at):
            child.deadlines[key] = deadline

    def on_jobs_ended(self, child: Child) -> bool:
        """Check the child's memory, and return whether it is retiring."""
        now, limit = self._clock.now(), child.memory_limit
        child.used_at = now
        child.deadlines = {key: d for key, d in child.deadlines.items() if key in child.jobs}
        if child.undoable_steps:
            child.undoable_steps = {step for step in child.undoable_steps if step[0] in child.jobs}
        if limit and not child.retiring and now >= child.check_memory_at:
            child.check_memory_at = now + 0.02
            if (used := child.memory()) > limit:
                log.info("Replacing a child that has grown to %d MiB", used >> 20)
                child.retiring = True
        return child.retiring

    def on_exit(self, child: Child, how: str) -> None:
        self.children.remove(child)
        if not child.ready and not self.closed:
            self._failed_starts += 1
            self._spawn_at = self._clock.now() + 0.1 * 2**self._failed_starts
            if self._failed_starts >= _FAILED_STARTS:
                self.broken = f"a child process {how} while starting"
        elif not child.retiring:
            log.warning("A child process %s; jobs it held: %d", how, len(child.jobs))

    def outcome_after_exit(self, child: Child, job: Claimed, token: str, how: str) -> Outcome:
        deadline, killed_at = child.deadlines.get((job.id, token)), child.killed_at
        isolated = child.role is Role.ISOLATED
        if deadline and deadline.timeout and killed_at is not None and deadline.at <= killed_at:
            outcome = timed_out(self._engine.tasks[job.task], job, token, deadline.timeout)
            outcome.crash_group = None if isolated else 1  # so its retry kills no other job
            return outcome
        if isolated and child.started != (job.id, token):
            return Outcome.unstarted(job.id, token)
        # If it was killed to stop a cancelled job, none of its jobs is a crash suspect.
        stops = [d.at for d in child.deadlines.values() if d.timeout is None]
        on_purpose = killed_at is not None and (self.closed or any(at <= killed_at for at in stops))
        if on_purpose or (deadline and not deadline.timeout):
            return Outcome(job.id, token, OutcomeKind.RELEASED, cut_off=True)
        if isolated:
            failure = Failure("Crashed", f"its process {how}")
            return Outcome(job.id, token, OutcomeKind.CRASHED, failure)
        group = placement.next_crash_group(len(child.jobs), self._settings)
        return Outcome(job.id, token, OutcomeKind.SUSPECTED, crash_group=group)

    def close(self) -> None:
        self.closed = True
        for child in list(self.children):
            if child.jobs or not child.ready:
                child.kill()
            else:
                child.stop()

"""Which child gets which job. These functions only decide, and the pool acts on them.

All children together run no more jobs at once than the worker has slots. An isolated child takes
one slot while it has jobs, and a shared child is told with each batch how many it may use.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tarry._jobs.runtime.outcome import RunKey
from tarry._stores.contract import Claimed
from tarry._worker.child.runner import RELEASE_UNSTARTED_AFTER
from tarry._worker.platform.permits import MOST_PERMITS
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor.children import Child, Role
from tarry._worker.supervisor.prefetch import Claim

T = TypeVar("T")

SHORT = 0.005  # jobs that usually take less are sent ahead to a child that is still busy
_TINY = 0.0005  # those that take less wait for nothing, so more children than cores do not help
START_CHILD_AFTER = 0.01  # of waiting for an isolated child, since one may soon be free
TAKE_BACK_AFTER = 0.025  # of waiting behind one job in an isolated child


@dataclass(slots=True, eq=False)
class Unplaced:
    """A job that cannot run in a shared child, and waits for another."""

    job: Claimed
    claim: Claim
    since: float
    crash_group: int = 0  # 0 unless it is here only because it is a crash suspect
    may_go_ahead: bool = False  # to a child that is still busy, if its task's jobs are short
    admitted: bool = True

    @property
    def key(self) -> RunKey:
        return self.job.id, self.claim.token

    @property
    def role(self) -> Role:
        return Role.SUSPECTS if self.crash_group > 1 else Role.ISOLATED

    @property
    def release_at(self) -> float:
        """When it goes back to its queue, if no slot is free for it."""
        return self.claim.at + RELEASE_UNSTARTED_AFTER

    def seconds(self, typical: Mapping[str, float]) -> float:
        """How long it is expected to run. Without limit, if it must have a child to itself."""
        return typical.get(self.job.task, math.inf) if self.may_go_ahead else math.inf


def next_crash_group(held: int, settings: WorkerSettings) -> int:
    """The jobs of a child that died run again in halves, until the one to blame is alone."""
    return max(min(held, settings.threads) // 2, 1)


def _room_for_suspects(children: Iterable[Child], settings: WorkerSettings) -> int:
    """How many more children may hold suspects: two per shared child, and one per group size."""
    most = 2 * settings.processes + settings.threads.bit_length()
    return most - sum(bool(child.crash_group and child.jobs) for child in children)


def free_slots(children: Iterable[Child], settings: WorkerSettings) -> int:
    return settings.slots - sum([child.used_slots for child in children])


def _most_children(seconds: float, settings: WorkerSettings) -> int:
    return settings.processes if seconds < _TINY else settings.slots


def _running_short_jobs(children: Iterable[Child], now: float) -> list[Child]:
    return [
        child
        for child in children
        if child.job_seconds < SHORT
        and child.jobs
        and not child.retiring
        and now - child.used_at < TAKE_BACK_AFTER
    ]


def assign(
    unplaced: Iterable[Unplaced],
    children: Sequence[Child],
    settings: WorkerSettings,
    typical: Mapping[str, float],
    free: int,
    now: float,
) -> dict[Child, list[Unplaced]]:
    """Choose children for the jobs that can be sent now, using at most `free` more slots.

    Short jobs may wait behind each other in an isolated child. Any other job gets an idle child,
    so it starts at once. Suspects share a child only with their own group.
    """
    usable = [c for c in children if c.role is not Role.SHARED and c.ready and not c.retiring]
    idle = [child for child in usable if not child.jobs]
    for_short = _running_short_jobs(usable, now)
    groups = {c: (c.crash_group, len(c.jobs)) for c in usable if c.crash_group and c.jobs}
    room = _room_for_suspects(children, settings)
    chosen: dict[Child, list[Unplaced]] = {}
    ahead: list[Unplaced] = []

    def take_idle(role: Role) -> Child | None:
        # Always the first, so that children that are no longer needed stay idle and are stopped.
        child = next((child for child in idle if child.role is role), None)
        if child:
            idle.remove(child)
        return child

    for item in unplaced if usable else ():
        if (seconds := item.seconds(typical)) < SHORT:
            ahead.append(item)
            wanted = idle and free > 0 and len(for_short) < _most_children(seconds, settings)
            if wanted and (child := take_idle(Role.ISOLATED)):
                for_short.append(child)
                free -= 1
        elif free > 0:
            group = item.crash_group
            child = next((c for c, (g, held) in groups.items() if held < g == group), None)
            if not child and (room > 0 or not group) and (child := take_idle(item.role)):
                room -= bool(group)
            if child:
                chosen.setdefault(child, []).append(item)
                free -= 1
                if group:
                    groups[child] = group, len(child.jobs) + len(chosen[child])
    most = sum([MOST_PERMITS - len(child.jobs) for child in for_short])
    return chosen | dict(share(ahead[:most], for_short))


def children_needed(
    unplaced: Sequence[Unplaced],
    children: Sequence[Child],
    settings: WorkerSettings,
    typical: Mapping[str, float],
    now: float,
) -> Counter[Role]:
    """The children to start: the shared ones, and others for jobs that have a slot and wait."""
    needed = Counter({Role.SHARED: settings.processes})
    free, room = max(free_slots(children, settings), 0), _room_for_suspects(children, settings)
    isolated = [c for c in children if c.role is Role.ISOLATED and c.ready and not c.retiring]
    # A child that has just become ready gets a moment to show how many jobs it can take.
    newest = max([child.ready_at for child in isolated], default=0.0)
    for group, count in Counter(item.crash_group for item in unplaced[:free]).items():
        if group:
            count = max(min(-(-count // group), room), 0)
            room -= count
            needed[Role.SUSPECTS if group > 1 else Role.ISOLATED] += count
    busy = _running_short_jobs(isolated, now)
    waiting = [(i.since, i.seconds(typical)) for i in unplaced[:free] if not i.crash_group]
    for child in busy:
        if len(child.jobs) > 1:
            _, oldest = next(iter(child.jobs.values()))
            waiting.append((oldest.at, child.job_seconds))
    late = [seconds for since, seconds in waiting if now >= max(since, newest) + START_CHILD_AFTER]
    short = [seconds for seconds in late if seconds < SHORT]
    more = max(_most_children(max(short, default=0), settings) - len(busy), 0)
    wanted = min(len(late) - len(short) + min(len(short), more), free)
    # Until the first ones have run, it is not known whether more would help.
    needed[Role.ISOLATED] += wanted if isolated else min(wanted, settings.processes)
    spare = (c for c in children if not c.retiring and (c.role is Role.SHARED or not c.jobs))
    needed -= Counter(child.role for child in spare)
    if settings.all_isolated:
        staying = sum(c.role is Role.ISOLATED and not c.retiring for c in children)
        needed[Role.SHARED], needed[Role.ISOLATED] = 0, settings.processes - staying
    return needed


def share_with_slots(
    jobs: list[Claimed], children: Iterable[Child], free: int, threads: int
) -> list[tuple[Child, list[Claimed], int]]:
    """Divide jobs and `free` slots among shared children. Empty if no child can have a slot."""
    busy, idle = [c for c in children if c.jobs], [c for c in children if not c.jobs]
    shares = share(jobs, busy + idle[: max(free, 0)])
    slots = {child: child.used_slots for child, _ in shares}
    wanted = {child: min(len(child.jobs) + len(part), threads) for child, part in shares}
    if sum(wanted.values()) - sum(slots.values()) <= free:
        slots = wanted
    else:
        for _ in range(free):
            slots[min((c for c in slots if slots[c] < wanted[c]), key=slots.__getitem__)] += 1
    return [(child, part, slots[child]) for child, part in shares]


def share(jobs: list[T], children: Iterable[Child]) -> list[tuple[Child, list[T]]]:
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


def _load(children: list[Child], jobs: Sequence[object]) -> int:
    return len(jobs) + sum(len(child.jobs) for child in children)

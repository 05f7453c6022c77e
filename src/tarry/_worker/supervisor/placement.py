"""Which child gets which job. These functions only decide, and the pool acts on them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tarry._jobs.runtime.outcome import RunKey
from tarry._stores.contract import Claimed
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor.children import Child, Role
from tarry._worker.supervisor.prefetch import Claim


@dataclass(slots=True, eq=False)
class Unplaced:
    """A job that cannot run in a shared child, and waits for another."""

    job: Claimed
    claim: Claim
    crash_group: int  # 0 unless it is here only because it is a crash suspect
    admitted: bool = True

    @property
    def key(self) -> RunKey:
        return self.job.id, self.claim.token

    @property
    def role(self) -> Role:
        return Role.SUSPECTS if self.crash_group > 1 else Role.ISOLATED


def next_crash_group(held: int, settings: WorkerSettings) -> int:
    """The jobs of a child that died run again in halves, until the one to blame is alone."""
    return max(min(held, settings.threads) // 2, 1)


def _room_for_suspects(children: Iterable[Child], settings: WorkerSettings) -> int:
    """How many more children may hold suspects: two per shared child, and one per group size."""
    most = 2 * settings.processes + settings.threads.bit_length()
    return most - sum(bool(child.crash_group and child.jobs) for child in children)


def child_for(item: Unplaced, children: Sequence[Child], settings: WorkerSettings) -> Child | None:
    """A child that can start this job now."""
    usable = [c for c in children if c.role is item.role and c.ready and not c.retiring]
    for child in usable:
        if child.crash_group == item.crash_group and 0 < len(child.jobs) < item.crash_group:
            return child
    if item.crash_group and _room_for_suspects(children, settings) <= 0:
        return None
    return next((child for child in usable if not child.jobs), None)


def children_needed(
    unplaced: Iterable[Unplaced], children: Sequence[Child], settings: WorkerSettings
) -> Counter[Role]:
    """The children that would have to be started so that no job waits for one."""
    needed = Counter({Role.SHARED: settings.processes})
    room = _room_for_suspects(children, settings)
    for group, count in Counter(item.crash_group for item in unplaced).items():
        if group:
            count = max(min(-(-count // group), room), 0)
            room -= count
        needed[Role.SUSPECTS if group > 1 else Role.ISOLATED] += count
    free = (c for c in children if not c.retiring and (c.role is Role.SHARED or not c.jobs))
    return needed - Counter(child.role for child in free)


def share(jobs: list[Claimed], children: Iterable[Child]) -> list[tuple[Child, list[Claimed]]]:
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

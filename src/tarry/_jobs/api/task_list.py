"""Every task that this app or a worker knows, with what its jobs have done lately."""

from dataclasses import dataclass

from tarry._core.checks import Duration
from tarry._jobs.api.history import JobStats, totals
from tarry._jobs.features import catalog, unknown_tasks
from tarry._jobs.state.engine import Engine


@dataclass(frozen=True, slots=True)
class TaskStatus:
    """`queue` is null if no worker has declared the task. `stats` is null if no job has run."""

    name: str
    queue: str | None
    limits: list[str]
    breaker: str | None
    stats: JobStats | None


def task_statuses(engine: Engine, period: Duration) -> list[TaskStatus]:
    known, stats = catalog.read_all(engine), totals(engine, "task", period)
    names = {facts.name for facts in known.values() if not _is_tarrys(facts.name)}
    return [
        TaskStatus(name, facts.queue, facts.limits, facts.breaker, stats.get(name))
        if (facts := known.get(name))
        else TaskStatus(name, None, [], None, stats.get(name))
        for name in sorted({*names, *stats, *unknown_tasks.waiting(engine.core.store)})
    ]


def _is_tarrys(name: str) -> bool:
    return name.startswith("tarry.") or name.endswith((":on_failure", ":on_cancel"))

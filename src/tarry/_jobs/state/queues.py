"""Which queues are served, and listing the jobs in them."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from tarry._core import checks
from tarry._core.paging import records
from tarry._errors import InvalidArgument
from tarry._jobs.model import worker_record
from tarry._jobs.model.policy import owner_name
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import JobFilter, JobRow, State, Store

PAUSED = "paused/"


def paused(store: Store) -> set[str]:
    return {record.key.removeprefix(PAUSED) for record in records(store, PAUSED)}


def unserved(store: Store, names: Iterable[str], own: tuple[str, ...]) -> list[str]:
    """Those of these queues that are paused, or that no worker claims from. `own` are ours."""
    now, stopped = store.now(), paused(store)
    served = [own, *(w.queues for w in worker_record.registered(store) if w.is_live(now))]
    return [q for q in names if q in stopped or all(some and q not in some for some in served)]


def job_filter(
    state: str | None, queue: str | None, task: str | None, owner: str | int | None
) -> JobFilter:
    try:
        wanted = None if state is None else State(str(state).strip().lower())
    except ValueError:
        raise InvalidArgument(f"state must be one of {', '.join(State)}, got {state!r}") from None
    return JobFilter(
        wanted,
        None if queue is None else checks.name(queue, "queue"),
        None if task is None else checks.name(task, "task"),
        None if owner is None else owner_name(owner),
    )


def find_jobs(
    engine: Engine, where: JobFilter, limit: int, before: str | None = None
) -> list[JobRow]:
    """`Store.find`, where any name of a task also finds the jobs stored under its other names."""
    task = engine.tasks.get(where.task or "")
    filters = [replace(where, task=name) for name in task.names] if task else [where]
    rows = [row for one in filters for row in engine.core.store.find(one, limit, before)]
    return sorted(rows, key=lambda row: row.id, reverse=True)[:limit]


def find_pages(engine: Engine, where: JobFilter, size: int = 100) -> Iterator[list[JobRow]]:
    """All that `find_jobs` matches, a page at a time."""
    page = find_jobs(engine, where, size)
    yield page
    while len(page) == size:
        page = find_jobs(engine, where, size, page[-1].id)
        yield page

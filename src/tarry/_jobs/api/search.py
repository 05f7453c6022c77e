"""Listing jobs by their columns, tag, key, batch, parent and time, each through an index."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec

from tarry._core import checks, ids
from tarry._errors import InvalidArgument, JobNotFound
from tarry._jobs.features import batches, keys, tags
from tarry._jobs.features.workflows import log
from tarry._jobs.features.workflows.children import ChildMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.queues import find_jobs, job_filter
from tarry._stores.contract import JobFilter, JobRow, Store

_SMALLEST_FILTERED_PAGE = 200
_MONTH = 30 * 86400


class JobSearch(msgspec.Struct, frozen=True):
    where: JobFilter = JobFilter()
    tag: str | None = None
    key: str | None = None
    batch: str | None = None
    parent: str | None = None
    since: float | None = None
    until: float | None = None  # the first time that is left out

    @classmethod
    def of(
        cls,
        state: str | None = None,
        queue: str | None = None,
        task: str | None = None,
        owner: str | int | None = None,
        tag: str | None = None,
        key: str | None = None,
        batch: str | None = None,
        parent: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> "JobSearch":
        """Check a user's filters."""
        first = None if since is None else checks.instant(since, "since")
        end = None if until is None else checks.instant(until, "until")
        if first is not None and end is not None and first > end:
            raise InvalidArgument(f"since ({since}) is later than until ({until})")
        return cls(
            job_filter(state, queue, task, owner),
            None if tag is None else checks.name(tag, "tag"),
            None if key is None else checks.name(key, "key"),
            None if batch is None else checks.name(batch, "batch").strip().lower(),
            None if parent is None else checks.name(parent, "parent").strip().lower(),
            first,
            end,
        )

    @property
    def has_own_index(self) -> bool:
        return bool(self.tag or self.key or self.batch or self.parent)

    def in_state(self, state: str) -> "JobSearch":
        where = self.where
        return msgspec.structs.replace(
            self, where=job_filter(state, where.queue, where.task, where.owner)
        )


class JobPage(NamedTuple):
    rows: list[JobRow]  # without their payloads; it may be empty before the last page
    read: int  # the jobs that were looked at
    next: str | None  # the `before` that continues after this page


def pages(
    engine: Engine, search: JobSearch, size: int, before: str | None = None
) -> Iterator[JobPage]:
    """Yield the jobs that match, from the highest id to the lowest."""
    period = _Period(search.since, search.until)
    if search != JobSearch(search.where):
        size = max(size, _SMALLEST_FILTERED_PAGE)
    is_narrowed = search.where != JobFilter() and not search.has_own_index
    if is_narrowed and search.until is not None and before is None:
        before = period.start(engine.core.store.find(JobFilter(), size))  # the cheapest listing
    while True:
        rows, before = _candidates(engine, search, size, before)
        before = before and period.skip(rows, before)
        found = [row for row in rows if period.holds(row) and _matches(engine, search, row)]
        yield JobPage(found, len(rows), before)
        if before is None:
            return


def _candidates(
    engine: Engine, search: JobSearch, size: int, before: str | None
) -> tuple[list[JobRow], str | None]:
    """Return the next jobs of the index that gets furthest, and where it ends if it has more."""
    listed = _listed_ids(engine, search, size + 1, before)
    if listed is None or (len(listed) > size and search.where != JobFilter()):
        rows = find_jobs(engine, search.where, size + 1, before)
        if len(rows) <= size:
            return rows, None
        if listed is None or rows[size - 1].id <= listed[size - 1]:
            return rows[:size], rows[size - 1].id
    stored = engine.core.store.get(listed[:size], payloads=False) if listed else {}
    rows = [stored[job_id] for job_id in listed[:size] if job_id in stored]
    return rows, listed[size - 1] if len(listed) > size else None


def _listed_ids(
    engine: Engine, search: JobSearch, limit: int, before: str | None
) -> list[str] | None:
    store = engine.core.store
    if search.key is not None:
        with contextlib.suppress(JobNotFound):
            job_id = keys.job_id(store, search.key)
            return [job_id] if before is None or job_id < before else []
        return []
    if search.batch is not None:
        return batches.member_ids(store, search.batch, limit, before)
    if search.parent is not None:
        return _child_ids(store, search.parent, limit, before)
    return None if search.tag is None else tags.job_ids(store, search.tag, limit, before)


def _child_ids(store: Store, parent_id: str, limit: int, before: str | None) -> list[str]:
    found: set[str] = set()
    for parent in store.get([parent_id], payloads=False).values():
        for entry in log.read(store, parent).values():
            if children := entry.children:
                # A duplicate leaves its own id unused, which is then not found in the store.
                found.update(ids.highest(children.first, children.count, limit, before))
                found.update(i for i in children.duplicates.values() if not before or i < before)
    return sorted(found, reverse=True)[:limit]


def _matches(engine: Engine, search: JobSearch, row: JobRow) -> bool:
    if not search.has_own_index:
        return True  # the store has applied `where`
    where, metadata = search.where, JobMetadata.load(row.metadata)
    task = engine.tasks.get(row.task)
    return (
        where.state in (None, row.state)
        and where.queue in (None, row.queue)
        and where.owner in (None, row.owner)
        and where.task in (None, *(task.names if task else [row.task]))
        and search.tag in (None, *metadata.tags)
        and search.batch in (None, metadata.of(batches.BatchMetadata).member_of)
        and search.parent
        in (None, *(job_id for job_id, _ in metadata.of(ChildMetadata).counted_by))
    )


class _Period:
    """Uses the ids as an index of the time of the enqueue.

    An id holds the time of the producer's clock, and `enqueued_at` that of the store. They differ
    if a clock is wrong, or if the job has waited at a broker. So the range of ids that is read
    grows by the largest differences among the jobs that have been read.
    """

    def __init__(self, since: float | None, until: float | None) -> None:
        self._since, self._until = since, until
        self._ahead = self._behind = 0.0

    def holds(self, row: JobRow) -> bool:
        at = checks.moment(row.enqueued_at).timestamp()  # rounded, as users see it
        return (self._since is None or at >= self._since) and (
            self._until is None or at < self._until
        )

    def start(self, newest: list[JobRow]) -> str | None:
        """Return where to begin, given the jobs with the highest ids of all."""
        if not newest or any(ids.time_of(row.id) is None for row in newest):
            return None
        self._note(newest)
        return self._above_until()

    def _note(self, rows: list[JobRow]) -> None:
        for row in rows:
            if (made := ids.time_of(row.id)) is not None:
                self._ahead = max(self._ahead, made - row.enqueued_at)
                self._behind = max(self._behind, row.enqueued_at - made)

    def _above_until(self) -> str | None:
        return None if self._until is None else ids.lowest_at(self._until + self._ahead + 0.002)

    def skip(self, rows: list[JobRow], before: str) -> str | None:
        """Return where to go on after these rows, without the ids that are outside the period."""
        if (self._since, self._until) == (None, None) or (reached := ids.time_of(before)) is None:
            return before
        self._note(rows)
        since = self._since
        if since is not None and reached < since - self._behind and not any(map(self.holds, rows)):
            # Far below, there may be random ids that a broker has brought.
            return ids.lowest_at(since - _MONTH) if reached > since - _MONTH else None
        return min(before, self._above_until() or before)

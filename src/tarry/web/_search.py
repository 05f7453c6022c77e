"""Listing and counting the jobs that match a query.

Words and causes have no index. So each request reads a limited number of jobs, newest first, and
returns the place at which the next request continues.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic

import msgspec

from tarry._core.ids import series
from tarry._jobs.api import holders, search
from tarry._jobs.api.search import JobSearch
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import JobFilter, JobRow
from tarry.web import _causes, _words
from tarry.web._query import JobQuery

PAGE_SIZE = 200
MAX_READ = 5000
TIME_LIMIT = 0.08


class JobScan:
    """Yields pages of jobs until a limit is reached. Pass `next` as `before` to continue."""

    def __init__(self, engine: Engine, wanted: JobQuery, step: int | None = None) -> None:
        self.next = wanted.before and wanted.before.strip().lower()
        self._pages = search.pages(engine, wanted.search(), step or PAGE_SIZE, self.next)
        self.read = 0

    def __iter__(self) -> Iterator[list[JobRow]]:
        deadline = monotonic() + TIME_LIMIT
        for page in self._pages:
            self.read, self.next = self.read + page.read, page.next
            yield page.rows
            if self.read >= MAX_READ or monotonic() > deadline:
                return


@dataclass
class SearchResult:
    rows: list[JobRow]
    next: str | None
    stopped_after: int | None = None  # the number of jobs read, if the scan stopped early
    matches: dict[str, list[str]] = field(default_factory=dict)  # by id: where the words are


def find(engine: Engine, wanted: JobQuery, limit: int) -> SearchResult:
    words = (wanted.q or "").casefold().split()
    scan = JobScan(engine, wanted, None if wanted.reads_each_job or limit > MAX_READ else limit)
    found = SearchResult([], None)
    for rows in scan:
        if wanted.cause:
            rows = [row for row in rows if _causes.has_cause(engine, row, wanted.cause)]
        if wanted.waits_for:
            rows = [row for row in rows if holders.limit_of(row) == wanted.waits_for]
        if words:
            found.matches |= _words.matches(engine, rows, words)
            rows = [row for row in rows if row.id in found.matches]
        found.rows += rows
        if len(found.rows) >= limit:
            found.next = found.rows[limit - 1].id if found.rows[limit:] or scan.next else None
            del found.rows[limit:]
            return found
    found.next, found.stopped_after = scan.next, scan.read if scan.next else None
    return found


class Counted(msgspec.Struct):
    """Add up `count`, and pass `next` as `before`, until that is null.

    Pass the first `above` that is not null as `before` to a bulk action. It then leaves alone the
    jobs that were enqueued after the count.
    """

    count: int
    above: str | None
    next: str | None


def count(engine: Engine, wanted: JobQuery) -> Counted:
    where = wanted.where()
    is_counted = wanted.search() == JobSearch(JobFilter(where.state, where.queue))
    if is_counted and not (wanted.reads_each_job or wanted.before):
        counts = engine.core.store.count().items()
        by_state = [one for name, one in counts if where.queue in (None, name)]
        total = sum(n for one in by_state for s, n in one.items() if where.state in (None, s))
        return Counted(total, _above(engine.core.store.find(where, 1)), None)
    found = find(engine, wanted, sys.maxsize)
    return Counted(len(found.rows), _above(found.rows), found.next)


def _above(rows: list[JobRow]) -> str | None:
    return series(rows[0].id, 1, 1)[0] if rows else None

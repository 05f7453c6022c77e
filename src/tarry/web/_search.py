"""Searching jobs and grouping failures.

The store has no index for these. So each request reads a limited number of jobs, newest first,
and returns the place at which the next request continues.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic

import msgspec

from tarry._core import checks
from tarry._cron.renames import current_task_name
from tarry._errors import TarryError
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.queues import find_jobs, job_filter
from tarry._jobs.state.status import visible_arguments
from tarry._stores.contract import JobFilter, JobRow
from tarry.web._http import HttpError

PAGE_SIZE = 200
MAX_READ = 5000
TIME_LIMIT = 0.08
_PAYLOADS_AT_ONCE = 50  # each may be 1 MiB

_VARYING = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\b0x[0-9a-f]+|\b[0-9a-f-]{12,}\b|\d+""", re.I)


class JobQuery(msgspec.Struct, kw_only=True):
    state: str | None = None
    queue: str | None = None
    task: str | None = None
    owner: str | None = None
    q: str | None = None
    cause: str | None = None
    before: str | None = None

    def where(self) -> JobFilter:
        for name in JobQuery.__struct_fields__:
            try:
                if name == "state":
                    job_filter(self.state, None, None, None)
                elif (value := getattr(self, name)) is not None:
                    checks.name(value, name)
            except TarryError as error:
                raise HttpError(400, str(error), name) from None
        return job_filter(self.state, self.queue, self.task, self.owner)


class JobScan:
    """Yields pages of jobs until a limit is reached. Pass `next` as `before` to continue."""

    def __init__(self, engine: Engine, wanted: JobQuery, step: int) -> None:
        self._engine, self._where, self._step = engine, wanted.where(), step
        self.next = wanted.before and wanted.before.strip().lower()
        self.read = 0

    def __iter__(self) -> Iterator[list[JobRow]]:
        deadline = monotonic() + TIME_LIMIT
        while True:
            rows = find_jobs(self._engine, self._where, self._step + 1, self.next)
            self.next = rows[self._step - 1].id if len(rows) > self._step else None
            del rows[self._step :]
            self.read += len(rows)
            yield rows
            if not self.next or self.read >= MAX_READ or monotonic() > deadline:
                return


@dataclass
class SearchResult:
    rows: list[JobRow]
    next: str | None
    stopped_after: int | None = None  # the number of jobs read, if the scan stopped early


def find(engine: Engine, wanted: JobQuery, limit: int) -> SearchResult:
    words = (wanted.q or "").casefold().split()
    scan = JobScan(engine, wanted, PAGE_SIZE if words or wanted.cause else limit)
    found: list[JobRow] = []
    for rows in scan:
        if wanted.cause:
            rows = [row for row in rows if cause_of(engine, row)[0] == wanted.cause]
        for start in range(0, len(rows), _PAYLOADS_AT_ONCE):
            some = rows[start : start + _PAYLOADS_AT_ONCE]
            found += _matching_words(engine, some, words) if words else some
        if len(found) >= limit:
            more = len(found) > limit or scan.next
            return SearchResult(found[:limit], found[limit - 1].id if more else None)
    return SearchResult(found, scan.next, scan.read if scan.next else None)


def _matching_words(engine: Engine, rows: list[JobRow], words: list[str]) -> Iterator[JobRow]:
    whole = engine.core.store.get([row.id for row in rows])
    for row in rows:
        metadata = JobMetadata.load(row.metadata)
        parts = [row.id, row.task, row.queue, row.owner or "", metadata.reason or ""]
        parts += engine.tasks[row.task].names if row.task in engine.tasks else ()
        parts += map(str, metadata.errors)
        with contextlib.suppress(TarryError, msgspec.DecodeError, KeyError):  # encrypted, or pruned
            arguments = visible_arguments(engine, whole[row.id]).items()
            parts += (
                name + "=" + bytes(value).decode().strip('"')
                for name, value in arguments
                if value is not None
            )
        text = "\n".join(parts).casefold()
        if all(word in text for word in words):
            yield row


def cause_of(engine: Engine, row: JobRow) -> tuple[str, Failure]:
    """A key for the last error that leaves out its numbers, ids and quoted values."""
    failure = (JobMetadata.load(row.metadata).errors or [Failure("", "")])[-1]
    message = failure.message.partition("\n")[0][:300]
    shape = message if failure.type == "KeyError" else _VARYING.sub("#", message)
    task = current_task_name(engine, row.task)
    key = hashlib.sha256(f"{task}\n{failure.type}\n{shape}".encode()).hexdigest()[:16]
    return key, failure


@dataclass
class FailureGroup:
    key: str
    task: str
    latest: Failure
    job_id: str  # of the latest
    first_at: float
    count: int = 0
    queues: set[str] = field(default_factory=set)


def causes(engine: Engine, wanted: JobQuery) -> tuple[list[FailureGroup], JobScan]:
    """Group failed jobs by task and error. The largest group comes first."""
    scan, groups = JobScan(engine, wanted, PAGE_SIZE), dict[str, FailureGroup]()
    for rows in scan:
        for row in rows:
            key, failure = cause_of(engine, row)
            task = current_task_name(engine, row.task)
            group = groups.setdefault(key, FailureGroup(key, task, failure, row.id, failure.at))
            group.count += 1
            group.queues.add(row.queue)
            group.first_at = min(group.first_at, failure.at)
            if failure.at > group.latest.at:
                group.latest, group.job_id = failure, row.id
    return sorted(groups.values(), key=lambda group: -group.count), scan

"""Searching jobs and grouping failures. No index serves these, so each request reads a bounded
stretch of the jobs, newest first, and says where to go on."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic

import msgspec

from tarry._core import checks
from tarry._errors import TarryError
from tarry._jobs.engine import Engine
from tarry._jobs.notes import Failure, Notes
from tarry._jobs.queues import job_filter
from tarry._jobs.status import visible_arguments
from tarry._stores.contract import JobFilter, JobRow, Store
from tarry.web._http import Refusal

STEP = 200
MOST_READ = 5000
PATIENCE = 0.08
_PAYLOADS_AT_ONCE = 50  # each may be 1 MiB

_VARYING = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\b0x[0-9a-f]+|\b[0-9a-f-]{12,}\b|\d+""", re.I)


class Filter(msgspec.Struct, kw_only=True):
    state: str | None = None
    queue: str | None = None
    task: str | None = None
    owner: str | None = None
    q: str | None = None
    cause: str | None = None
    before: str | None = None

    def where(self) -> JobFilter:
        for name in Filter.__struct_fields__:
            try:
                if name == "state":
                    job_filter(self.state, None, None, None)
                elif (value := getattr(self, name)) is not None:
                    checks.name(value, name)
            except TarryError as error:
                raise Refusal(400, str(error), name) from None
        return job_filter(self.state, self.queue, self.task, self.owner)


class Stretch:
    """Pages of jobs until a bound is met. Then `next` is the `before` that goes on, if any."""

    def __init__(self, store: Store, wanted: Filter, step: int) -> None:
        self._store, self._where, self._step = store, wanted.where(), step
        self.next = wanted.before and wanted.before.strip().lower()
        self.read = 0

    def __iter__(self) -> Iterator[list[JobRow]]:
        deadline = monotonic() + PATIENCE
        while True:
            rows = self._store.find(self._where, self._step + 1, self.next)
            self.next = rows[self._step - 1].id if len(rows) > self._step else None
            del rows[self._step :]
            self.read += len(rows)
            yield rows
            if not self.next or self.read >= MOST_READ or monotonic() > deadline:
                return


@dataclass
class Found:
    rows: list[JobRow]
    next: str | None
    stopped_after: int | None = None  # this many were read, and that didn't fill the page


def find(engine: Engine, wanted: Filter, limit: int) -> Found:
    words = (wanted.q or "").casefold().split()
    stretch = Stretch(engine.core.store, wanted, STEP if words or wanted.cause else limit)
    found: list[JobRow] = []
    for rows in stretch:
        if wanted.cause:
            rows = [row for row in rows if cause_of(row)[0] == wanted.cause]
        for start in range(0, len(rows), _PAYLOADS_AT_ONCE):
            some = rows[start : start + _PAYLOADS_AT_ONCE]
            found += _mentioning(engine, some, words) if words else some
        if len(found) >= limit:
            more = len(found) > limit or stretch.next
            return Found(found[:limit], found[limit - 1].id if more else None)
    return Found(found, stretch.next, stretch.read if stretch.next else None)


def _mentioning(engine: Engine, rows: list[JobRow], words: list[str]) -> Iterator[JobRow]:
    whole = engine.core.store.get([row.id for row in rows])
    for row in rows:
        notes = Notes.load(row.notes)
        parts = [row.id, row.task, row.queue, row.owner or "", notes.reason or ""]
        parts += map(str, notes.errors)
        with contextlib.suppress(TarryError, msgspec.DecodeError, KeyError):  # sealed, or pruned
            arguments = visible_arguments(engine, whole[row.id]).items()
            parts += (
                name + "=" + bytes(value).decode().strip('"')
                for name, value in arguments
                if value is not None
            )
        text = "\n".join(parts).casefold()
        if all(word in text for word in words):
            yield row


def cause_of(row: JobRow) -> tuple[str, Failure]:
    """A key for the last error that leaves out its numbers, ids and quoted values."""
    failure = (Notes.load(row.notes).errors or [Failure("", "")])[-1]
    message = failure.message.partition("\n")[0][:300]
    shape = message if failure.type == "KeyError" else _VARYING.sub("#", message)
    key = hashlib.sha256(f"{row.task}\n{failure.type}\n{shape}".encode()).hexdigest()[:16]
    return key, failure


@dataclass
class Cause:
    key: str
    task: str
    latest: Failure
    job_id: str  # of the latest
    first_at: float
    count: int = 0
    queues: set[str] = field(default_factory=set)


def causes(store: Store, wanted: Filter) -> tuple[list[Cause], Stretch]:
    """The commonest first."""
    stretch, groups = Stretch(store, wanted, STEP), dict[str, Cause]()
    for rows in stretch:
        for row in rows:
            key, failure = cause_of(row)
            group = groups.setdefault(key, Cause(key, row.task, failure, row.id, failure.at))
            group.count += 1
            group.queues.add(row.queue)
            group.first_at = min(group.first_at, failure.at)
            if failure.at > group.latest.at:
                group.latest, group.job_id = failure, row.id
    return sorted(groups.values(), key=lambda group: -group.count), stretch

"""The tasks whose jobs are failing now, although they have attempts left."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from tarry._cron.renames import current_task_name
from tarry._jobs.api.overview import Overview
from tarry._jobs.model import statistics
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.statistics import AttemptCounts
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import JobFilter, JobRow, State

_READ = 100
_READ_FOR = 0.04  # seconds; with hundreds of queues, each listing is slow
_RECENT = 300
_FEWEST_FAILURES, _LOWEST_SHARE = 5, 0.1


@dataclass
class Retrying:
    task: str
    latest: Failure
    count: int = 0
    has_more: bool = False


class Retries(NamedTuple):
    tasks: list[Retrying]
    unread: list[str]  # tasks that have failed lately, whose scheduled jobs were not read


def waits_to_retry(row: JobRow, metadata: JobMetadata) -> bool:
    return bool(metadata.errors) and metadata.errors[-1].attempt == row.attempt


def retrying(engine: Engine, summary: Overview) -> Retries:
    """They have no index. So read all scheduled jobs if they are few, or those of failing tasks."""
    if not (scheduled := summary.total(State.SCHEDULED)):
        return Retries([], [])
    store, unread = engine.core.store, list[str]()
    if scheduled > _READ:
        counts = statistics.attempts_by_task(store, 86400, summary.now)
        unread = sorted((t for t in counts if counts[t].failed), key=lambda t: -counts[t].failed)
    rows: dict[str, JobRow] = {}
    complete, deadline = set[str](), time.monotonic() + _READ_FOR
    while unread and time.monotonic() < deadline:
        own = store.find(JobFilter(State.SCHEDULED, task=(task := unread.pop(0))), _READ)
        rows |= {row.id: row for row in own}
        complete |= {task} if len(own) < _READ else set()
    if not unread:
        rows |= {row.id: row for row in store.find(JobFilter(State.SCHEDULED), _READ)}
    found: dict[str, Retrying] = {}
    for row in rows.values():
        if waits_to_retry(row, metadata := JobMetadata.load(row.metadata)):
            task, error = current_task_name(engine, row.task), metadata.errors[-1]
            one = found.setdefault(task, Retrying(task, error))
            one.count, one.latest = one.count + 1, max(one.latest, error, key=lambda e: e.at)
            one.has_more |= scheduled > _READ and row.task not in complete
    return Retries(sorted(found.values(), key=lambda one: -one.count), unread)


def failing_often(engine: Engine, now: float) -> dict[str, AttemptCounts]:
    """In the last five minutes. With a short backoff, their jobs are seldom seen as scheduled."""
    return {
        current_task_name(engine, task): counts
        for task, counts in statistics.attempts_by_task(engine.core.store, _RECENT, now).items()
        if counts.failed
        >= max(_FEWEST_FAILURES, _LOWEST_SHARE * (counts.failed + counts.succeeded))
    }

"""Unique and debounced jobs: `unique=` and `debounce=`.

A record under the call's key holds the id of the job that stands for all such calls.
"""

import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument, InvalidState
from tarry._jobs.features import file_refs
from tarry._jobs.features.file_refs import FileMetadata
from tarry._jobs.features.limits import LimitMetadata
from tarry._jobs.features.upstream import UpstreamMetadata
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.current import CURRENT_RUN
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.model.policy import listed
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, JobRow, State

log = logging.getLogger("tarry")


@dataclass(frozen=True)
class Unique:
    """The long form of a task's `unique=` option.

    Args:
        by: The parameters that make two calls equal. The default is all of them.
        until: "ended" keeps other jobs out until this one has ended. "started" lets a new job in
            as soon as this one starts, so that a change during the run is not missed.

    Raises:
        InvalidArgument: `until` is neither of these.

    Example:
        @app.task(unique=tarry.Unique(by=["feed"], until="started"))
        def refresh(feed: str) -> None: ...
    """

    by: Sequence[str] | None = None
    _: KW_ONLY
    until: Literal["ended", "started"] = "ended"

    def __post_init__(self) -> None:
        if self.until not in ("ended", "started"):
            raise InvalidArgument(f"until must be 'ended' or 'started', got {self.until!r}")


@dataclass(frozen=True)
class Debounce:
    """The long form of a task's `debounce=` option. Of a burst of calls, only the last runs.

    Args:
        wait: The job runs this long after the last call.
        per: A parameter. Calls with different values of it do not replace each other.
        max_wait: The job runs at most this long after the first call, even if calls keep coming.

    Raises:
        InvalidArgument: `wait` is not above 0, or `max_wait` is shorter than `wait`.

    Example:
        @app.task(debounce=tarry.Debounce(5, per="doc", max_wait=60))
        def index(doc: int) -> None: ...
    """

    wait: Duration
    _: KW_ONLY
    per: str | None = None
    max_wait: Duration | None = None

    def __post_init__(self) -> None:
        wait = checks.seconds(self.wait, "debounce", zero=False)
        if self.max_wait is not None and checks.seconds(self.max_wait, "max_wait") < wait:
            raise InvalidArgument(f"max_wait must be at least the wait of {wait:g} s")


class Deduplication(NamedTuple):
    """The settings of a task that is unique or debounced."""

    parameters: list[str] | None  # those that make up the key; None for all
    debounce: float | None = None  # None if the task is unique
    max_wait: float = math.inf
    until_started: bool = False


class UniqueMetadata(FeatureMetadata):
    unique: str | None = None  # the key of the record that the job holds
    debounce: str | None = None
    freed: str | None = msgspec.field(name="unique_freed", default=None)  # for until="started"

    @property
    def key(self) -> str | None:
        return self.unique or self.debounce


class UniqueKeys(JobFeature):
    options = frozenset({"unique", "debounce"})
    checked_records: Mapping[str, int] = {"unique/": 100}
    batched_fields = frozenset({"unique", "debounce"})

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._warned: set[str] = set()

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        unique, debounce = options.get("unique", False), options.get("debounce")
        if unique is not False and debounce is not None:
            raise InvalidArgument(
                "unique and debounce exclude each other. "
                "To debounce by a parameter, use debounce=tarry.Debounce(wait, per=name)"
            )
        if debounce is not None:
            debounce = debounce if isinstance(debounce, Debounce) else Debounce(debounce)
            per = [] if debounce.per is None else [debounce.per]
            settings = Deduplication(per, checks.seconds(debounce.wait, "debounce"))
            if debounce.max_wait is not None:
                settings = settings._replace(max_wait=checks.seconds(debounce.max_wait, "max_wait"))
        elif unique is not False:
            if not isinstance(unique, Unique):
                unique = Unique(None if unique is True else unique)
            by = None if unique.by is None else listed(unique.by)
            settings = Deduplication(by, until_started=unique.until == "started")
            task.checked_at_admission |= settings.until_started
        else:
            return
        task.require_parameters(settings.parameters or ())
        task.add_settings(settings)
        task.has_metadata = True

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        if task and (own := task.settings(Deduplication)):
            parts = (task.signature.key(args, own.parameters), self._engine.core.carried.key())
            digest = hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()
            if own.debounce is None:
                metadata.of(UniqueMetadata).unique = f"unique/{task.name}/{digest}"
            else:
                metadata.of(UniqueMetadata).debounce = f"debounce/{task.name}/{digest}"

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        key = phase is not Phase.ADMIT and metadata.of(UniqueMetadata).key
        return [key] if key else []

    def min_format(self, task: Definition, metadata: JobMetadata) -> int:
        own = task.settings(Deduplication)
        return 2 if own and own.until_started else 1

    def find_duplicate(
        self, tx: JobTransaction, job: LoadedJob, task: Definition | None, settings: CallSettings
    ) -> str | None:
        key = job.metadata.of(UniqueMetadata).key
        if key is None:
            return None
        holder, own = _holder(tx, key, task), task.settings(Deduplication) if task else None
        if own and own.debounce is not None:
            if self._debounce(
                tx, job, tx.job(holder) if holder else None, own.debounce, own.max_wait
            ):
                return holder
        elif holder and not self._is_successor(job, holder, settings):
            return holder
        tx.put(key, job.row.id.encode())
        return None

    def _debounce(
        self,
        tx: JobTransaction,
        job: LoadedJob,
        earlier: LoadedJob | None,
        wait: float,
        max_wait: float,
    ) -> bool:
        """Set the time of a debounced call. Return whether the earlier job has taken it over."""
        if earlier and not _can_replace_call(earlier, job):
            earlier = None
        first_call_at = earlier.row.enqueued_at if earlier else tx.now
        delayed_until = job.row.run_at if job.row.state is State.SCHEDULED else 0
        job.row.run_at = max(delayed_until, min(tx.now + wait, first_call_at + max_wait))
        job.row.state = State.SCHEDULED if job.row.run_at > tx.now else State.READY
        if earlier is None:
            return False
        _replace_call(tx, earlier, job)
        return True

    def _is_successor(self, job: LoadedJob, holder: str, settings: CallSettings) -> bool:
        """Whether the job that holds the key is enqueueing its own next run."""
        run = CURRENT_RUN.get(None)
        if run is None or run.id != holder:
            return False
        if not settings.timed and job.row.task not in self._warned:
            self._warned.add(job.row.task)
            log.warning(
                "A unique job of %s enqueued itself, which is a duplicate and does nothing. "
                'Give the call a delay, or declare the task with tarry.Unique(until="started")',
                job.row.task,
            )
        return settings.timed

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        own, stored = task.settings(Deduplication), job.metadata.of(UniqueMetadata)
        if own and own.until_started and stored.unique:
            self.on_end(tx, job)
            stored.unique, stored.freed = None, stored.unique
            tx.save(job)
        return True

    def on_unstarted(self, tx: JobTransaction, job: LoadedJob) -> None:
        stored = job.metadata.of(UniqueMetadata)
        if stored.freed and tx.record(stored.freed) is None:
            stored.unique = stored.freed
            tx.put(stored.unique, job.row.id.encode())

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        job.metadata.of(UniqueMetadata).freed = None  # neither a retry nor a replay takes it again

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        key = job.metadata.of(UniqueMetadata).key
        if key and tx.record(key) == job.row.id.encode():
            tx.delete(key)

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        if key := job.metadata.of(UniqueMetadata).unique:
            if (holder := _holder(tx, key, self._engine.tasks.get(job.row.task))) is None:
                tx.put(key, job.row.id.encode())
            # A job with upstream jobs is replayed with them, and must not make their replay fail.
            elif not job.metadata.of(UpstreamMetadata).after:
                raise InvalidState(
                    f"job {job.row.id} is unique, and its twin {holder} has not ended"
                )

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        if (holder := _holder(tx, key, None)) is None:
            return None
        job = tx.job(holder)
        if job and (job.row.state not in FINAL or job.needs_newer_release):
            return None
        if job:
            lifecycle.run_deferred_hooks(self._engine, tx, job)
        tx.delete(key)
        return f"job {holder} had ended, but still held its unique key"


def _holder(tx: JobTransaction, key: str, task: Definition | None) -> str | None:
    """Return the id of the job that holds the key, under any of its task's names."""
    keys = [key, *task.renamed(key)] if task else [key]
    return next((value.decode() for value in [tx.record(one) for one in keys] if value), None)


def _can_replace_call(earlier: LoadedJob, job: LoadedJob) -> bool:
    old, new = earlier.row, job.row
    return (
        old.state in (State.SCHEDULED, State.READY)
        and old.token is None
        and not earlier.metadata.blocked_by
        and old.min_format >= new.min_format  # a stored job's format cannot change
        and (old.queue, old.priority, old.owner) == (new.queue, new.priority, new.owner)
        and earlier.metadata.of(UpstreamMetadata).after == job.metadata.of(UpstreamMetadata).after
    )


def _replace_call(tx: JobTransaction, earlier: LoadedJob, job: LoadedJob) -> None:
    """Give a debounced job that still waits the arguments and the time of a later call."""
    row, metadata = earlier.row, earlier.metadata
    row.payload, row.state, row.run_at = job.row.payload, job.row.state, job.row.run_at
    metadata.of(LimitMetadata).keys = job.metadata.of(LimitMetadata).keys
    metadata.expires_at, metadata.expires_in = job.metadata.expires_at, job.metadata.expires_in
    metadata.timeout, metadata.attempts = job.metadata.timeout, job.metadata.attempts
    if metadata.expires_in is not None:
        metadata.expires_in += tx.now - row.enqueued_at
    file_refs.attach(tx, earlier, job.metadata.of(FileMetadata).ids)
    tx.save(earlier)

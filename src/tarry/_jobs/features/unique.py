"""Unique and debounced jobs: `unique=` and `debounce=`.

A record under the call's key holds the id of the job that stands for all such calls.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import msgspec

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument, InvalidState
from tarry._jobs.features import file_refs
from tarry._jobs.features.file_refs import FileMetadata
from tarry._jobs.features.limits import LimitMetadata
from tarry._jobs.features.upstream import UpstreamMetadata
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.model.policy import listed
from tarry._jobs.state import lifecycle
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, JobRow, State


@dataclass(frozen=True)
class Debounce:
    """Only the last call of a burst runs, `wait` after it was made, for each value of `per`."""

    wait: Duration
    _: KW_ONLY
    per: str | None = None

    def __post_init__(self) -> None:
        checks.seconds(self.wait, "debounce", zero=False)


class Deduplication(NamedTuple):
    """The settings of a task that is unique or debounced."""

    parameters: list[str] | None  # those that make up the key; None for all
    debounce: float | None  # None if the task is unique


class UniqueMetadata(FeatureMetadata):
    unique: str | None = None  # the key of the record that the job holds
    debounce: str | None = None

    @property
    def key(self) -> str | None:
        return self.unique or self.debounce


class UniqueKeys(JobFeature):
    options = frozenset({"unique", "debounce"})
    checked_records: Mapping[str, int] = {"unique/": 100}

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
        elif unique is not False:
            settings = Deduplication(None if unique is True else listed(unique), None)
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

    def find_duplicate(
        self, tx: JobTransaction, job: LoadedJob, task: Definition | None
    ) -> str | None:
        key = job.metadata.of(UniqueMetadata).key
        if key is None:
            return None
        holder, own = _holder(tx, key, task), task.settings(Deduplication) if task else None
        if own and own.debounce is not None:
            job.row.state = State.SCHEDULED
            job.row.run_at = max(job.row.run_at, tx.now + own.debounce)
            earlier = tx.job(holder) if holder else None
            if earlier and _can_replace_call(earlier, job):
                _replace_call(tx, earlier, job)
                return earlier.row.id
        elif holder:
            return holder
        tx.put(key, job.row.id.encode())
        return None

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
        and (old.queue, old.priority, old.owner) == (new.queue, new.priority, new.owner)
        and old.min_format == new.min_format
        and earlier.metadata.of(UpstreamMetadata).after == job.metadata.of(UpstreamMetadata).after
    )


def _replace_call(tx: JobTransaction, earlier: LoadedJob, job: LoadedJob) -> None:
    """Give a debounced job that still waits the arguments and the time of a later call."""
    row, metadata = earlier.row, earlier.metadata
    row.payload, row.state, row.run_at = job.row.payload, job.row.state, job.row.run_at
    metadata.of(LimitMetadata).keys = job.metadata.of(LimitMetadata).keys
    metadata.expires_at, metadata.expires_in = job.metadata.expires_at, job.metadata.expires_in
    if metadata.expires_in is not None:
        metadata.expires_in += tx.now - row.enqueued_at
    file_refs.attach(tx, earlier, job.metadata.of(FileMetadata).ids)
    tx.save(earlier)

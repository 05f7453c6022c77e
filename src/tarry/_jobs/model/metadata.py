"""What tarry keeps about a job beside the store's columns, as one flat JSON object.

A plain job has no metadata. The engine's own fields are in `JobMetadata`. Each feature declares
its fields in a subclass of `FeatureMetadata`. The stored name of a field must never change.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import field

from tarry._core.unknown_fields import unknown_fields
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.job_log import StoredLog
from tarry._stores.contract import JobRow, State

ProgressReport = tuple[float, float | None, str]  # done, total, message


class FeatureMetadata(msgspec.Struct, omit_defaults=True):
    """One feature's fields. Each needs a default, and a name that no other feature uses.

    While any field differs from its default, the hooks are also called when the job succeeds and
    when it is pruned. See `Feature.batched_fields`.
    """


class FairShare(msgspec.Struct, array_like=True, frozen=True, gc=False):
    key: str
    weight: float
    label: str


class _WithShare(msgspec.Struct, gc=False):
    fair: FairShare | None = None


F = TypeVar("F", bound=FeatureMetadata)


class JobMetadata(msgspec.Struct, omit_defaults=True, dict=True):
    expires_at: float | None = None
    expires_in: float | None = None  # counted from enqueued_at, which only the store knows
    keep: float | None = None  # the task's `keep`, for a process that does not know the task
    min_keep: float = 0  # the job came from a broker, which may deliver it again for this long
    hidden: list[str] = []  # the parameters that the dashboard and the CLI never show
    errors: list[Failure] = []
    progress: ProgressReport | None = None
    log: StoredLog | None = None
    reason: str | None = None  # why it was cancelled, or will be when its run ends
    finished_anyway: bool = False  # it was cancelled while it ran, and its code went on to the end
    # It was cancelled because another job failed. A replay of that job replays this one too.
    revivable: bool = field(name="blocked", default=False)
    # The key of the record that counts it as blocked. It stays set until the next admission.
    blocked_by: str | None = field(name="parked", default=None)
    # It ended in a user's transaction, and the features have not been told yet.
    hooks_deferred: bool = field(name="unsettled", default=False)
    key: str | None = None  # the user's own name for the job
    tags: list[str] = []
    timeout: float | None = None  # given for this job, in place of its task's
    attempts: int | None = None  # the same
    backoff: list[float] = []  # the same
    result_error: str | None = None  # why its result could not be stored
    schedule: str | None = None  # the schedule that made it
    tick: float | None = None

    # These belong to features, but nothing has to change when the job succeeds.
    keyed: str = ""  # the first letter of each option whose key it has: "f" or "o"
    fair: FairShare | None = None
    group: str | None = None  # of a bulk task: the items that may run together
    group_size: int | None = None  # after a crash, the most items that it may run with

    # It was in a child that crashed, so it runs apart from other jobs.
    crash_suspect: bool = field(name="suspect", default=False)
    crash_group: int = 1  # the number of suspects that may share its process
    crashes: int = 0
    lease_expirations: int = field(name="losses", default=0)
    # It may be what kills whole workers, and is the only such job on its worker.
    quarantined: bool = field(name="on_trial", default=False)

    def __post_init__(self) -> None:
        self._stored = b""
        self._loaded: dict[type, FeatureMetadata] = {}

    def of(self, kind: type[F]) -> F:
        """Return one feature's fields. Changes to them are stored when the job is saved."""
        fields = self._loaded.get(kind)
        if fields is None:
            fields = self._loaded[kind] = _decoder(kind)(self._stored) if self._stored else kind()
        assert isinstance(fields, kind)
        return fields

    @property
    def needs_hooks(self) -> bool:
        """Whether anything else has to change when this job succeeds or is pruned."""
        return self._needs_hooks(self._feature_fields())

    @property
    def has_records(self) -> bool:
        """Whether the engine's own fields name records, which must be deleted with the job."""
        return bool(self.key or self.tags or (self.log and self.log.page_sizes))

    @property
    def changes_at_success(self) -> bool:
        """Whether the engine's own fields make a success more than a change of state."""
        return bool(
            self.reason
            or self.hooks_deferred
            or self.schedule
            or self.blocked_by
            or self.revivable
            or self.quarantined
        )

    def encode(self) -> tuple[bytes, bool]:
        """Return the stored form, and `needs_hooks`."""
        others = self._feature_fields()
        data = _encode(msgspec.to_builtins(self) | others if others else self)
        return b"" if data == b"{}" else data, self._needs_hooks(others)

    def dump(self) -> bytes:
        return self.encode()[0]

    def write_to(self, row: JobRow) -> None:
        data, row.needs_hooks = self.encode()
        # While the job runs, keep the padding that saves SQLite from rewriting its payload.
        padded = data and row.state is State.RUNNING and row.metadata.endswith(b" ")
        row.metadata = data.ljust(len(row.metadata)) if padded else data

    @staticmethod
    def load(data: bytes) -> "JobMetadata":
        if not data:
            return JobMetadata()
        metadata = _decode(data)
        metadata._stored = data
        return metadata

    def _needs_hooks(self, others: dict[str, Any]) -> bool:
        return bool(
            others
            or self.has_records
            or self.reason
            or self.hooks_deferred
            or self.schedule
            or self.blocked_by
        )

    def _feature_fields(self) -> dict[str, Any]:
        """The stored fields of features, including those that only a later release knows."""
        fields: dict[str, Any] = unknown_fields(self._stored, JobMetadata)
        for loaded in self._loaded.values():
            for name in loaded.__struct_encode_fields__ if fields else ():
                fields.pop(name, None)
            fields |= msgspec.to_builtins(loaded)
        return fields


def fair_share(stored: bytes) -> FairShare | None:
    return _decode_share(stored).fair


def feature_field_names(stored: bytes) -> tuple[str, ...]:
    """The stored names of the fields that belong to features."""
    return tuple(unknown_fields(stored, JobMetadata))


@cache
def _decoder(kind: type[FeatureMetadata]) -> Callable[[bytes], FeatureMetadata]:
    return msgspec.json.Decoder(kind).decode


_decode_share = msgspec.json.Decoder(_WithShare).decode
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(JobMetadata).decode

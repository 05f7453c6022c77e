"""Where a job's steps are stored: one record for each, numbered in the order in which they began.

The first release lists the names of finished steps in the job's metadata, and keeps each value in
a record under its name. Plain steps are still stored that way too, so it can resume their jobs.
"""

from collections.abc import Callable, Iterable

import msgspec
from msgspec import field

from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.model.steps import StepEntry, Wait
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow, State, Store

PREFIX = "steplog/"
UNWINDING_PREFIX = "unwind/"
TIMER = "workflow"  # has a job look at its waits, or go on with its undos
_MAX_LISTED = 1000  # the most steps that the first release allows


class WorkflowMetadata(FeatureMetadata):
    is_marked: bool = field(name="workflow", default=False)  # see `mark`
    has_undo: bool = False
    has_children: bool = False
    has_signal_ids: bool = False
    # The steps whose children may not all have ended.
    open: list[int] = field(name="open_steps", default_factory=list)
    # For each name with signals to take: the number of the oldest, and of the next to be sent.
    mailbox: dict[str, tuple[int, int]] = field(default_factory=dict)
    signals_sent: int = 0
    waits: list[Wait] = field(default_factory=list)  # while it is suspended
    deadline: float | None = field(name="wait_deadline", default=None)  # it has a timer for this
    slept_until: float | None = None  # that wait is over once the job runs, even if it runs early
    # The steps whose stored errors failed the job.
    uncaught: list[int] = field(name="uncaught_steps", default_factory=list)
    replay_from: int | None = None  # only within the transaction of a replay
    # How often steps have been forgotten. It is part of each idempotency key.
    generation: int = field(name="step_generation", default=0)
    # The log has the numbers from `first` up to `end`, with gaps. A number is never used again.
    first: int = field(name="first_step", default=0)
    # These two come last, because a checkpoint sends only what follows the first difference.
    listed: list[str] = field(name="steps", default_factory=list)
    end: int = field(name="steps_end", default=0)


def entry_key(job_id: str, number: int) -> str:
    return f"{PREFIX}{job_id}/{number}"


def value_key(job_id: str, name: str) -> str:
    """The record with the value of a listed step. Any other step has its value in its entry."""
    return f"step/{job_id}/{name}"


def counter_key(job_id: str, number: int) -> str:
    return f"children/{job_id}/{number}"


def unwinding_key(job_id: str) -> str:
    return UNWINDING_PREFIX + job_id


def keys(job_id: str, own: WorkflowMetadata) -> list[str]:
    """The records that `entries` reads."""
    numbered = [entry_key(job_id, number) for number in range(own.first, own.end)]
    return numbered + [value_key(job_id, name) for name in own.listed]


def entries(
    job_id: str, own: WorkflowMetadata, record: Callable[[str], bytes | None]
) -> dict[int, StepEntry]:
    """Return the job's steps by number, in order, each with its value if that is still stored."""
    values = {name: record(value_key(job_id, name)) for name in own.listed}
    logged = {}
    for number in range(own.first, own.end):
        if data := record(entry_key(job_id, number)):
            entry = decode(data)
            if entry.name in values:  # the first release may have finished it
                entry.state, entry.value = State.SUCCEEDED, values.pop(entry.name)
            elif entry.kind == "step" and entry.state is State.SUCCEEDED and entry.value is None:
                continue  # from before the first release replayed the job
            logged[number] = entry
    # The steps of the first release have no entry. They get negative numbers.
    older = (StepEntry(name, value=value) for name, value in values.items())
    return dict(enumerate(older, -len(values))) | logged


def needs_mark(own: WorkflowMetadata, entry: StepEntry) -> bool:
    """Whether the first release would run a job with this step wrongly."""
    is_plain = entry.kind == "step" and not (entry.undo or entry.error_class or entry.until)
    return not is_plain or len(own.listed) >= _MAX_LISTED


def mark(tx: JobTransaction, job: LoadedJob) -> WorkflowMetadata:
    """Keep the job from the first release from now on, and return its fields for changing."""
    own = job.metadata.of(WorkflowMetadata)
    own.is_marked, job.row.min_format = True, max(job.row.min_format, 2)
    tx.save(job)
    return own


def write(job_id: str, own: WorkflowMetadata, number: int, entry: StepEntry) -> dict[str, bytes]:
    """Note the entry in the metadata, and return the records to store."""
    own.end = max(own.end, number + 1)
    if own.is_marked or entry.value is None:
        return {entry_key(job_id, number): _encode(entry)}
    if entry.name not in own.listed:
        own.listed.append(entry.name)
    return {
        value_key(job_id, entry.name): entry.value,
        entry_key(job_id, number): _encode(msgspec.structs.replace(entry, value=None)),
    }


def read(store: Store, row: JobRow) -> dict[int, StepEntry]:
    """`entries`, outside a transaction."""
    own = JobMetadata.load(row.metadata).of(WorkflowMetadata)
    wanted = keys(row.id, own)
    return entries(row.id, own, (store.read(wanted) if wanted else {}).get)


def load(tx: JobTransaction, job_id: str, number: int) -> StepEntry | None:
    return tx.load_record(entry_key(job_id, number), StepEntry)


def save(tx: JobTransaction, job_id: str, number: int, entry: StepEntry) -> None:
    """Store the entry of a marked job."""
    tx.save_record(entry_key(job_id, number), entry)


def delete(tx: JobTransaction, job_id: str, own: WorkflowMetadata, numbers: Iterable[int]) -> None:
    for number in numbers:
        tx.save_record(entry_key(job_id, number), None)
        if own.has_children:
            tx.save_record(counter_key(job_id, number), None)


def forget_all(tx: JobTransaction, job: LoadedJob) -> None:
    """Delete every step, without reading any."""
    job_id, own = job.row.id, job.metadata.of(WorkflowMetadata)
    if own.listed or own.end > own.first:
        own.generation += 1
    for name in own.listed:
        tx.delete(value_key(job_id, name))
    delete(tx, job_id, own, range(own.first, own.end))
    own.first, own.listed, own.open, own.uncaught = own.end, [], [], []
    own.has_undo = own.has_children = False


def forget_from(tx: JobTransaction, job: LoadedJob, start: int) -> None:
    """Delete the step with this number, and the later ones."""
    job_id, own = job.row.id, job.metadata.of(WorkflowMetadata)
    kept = {e.name for n, e in entries(job_id, own, tx.record).items() if n < start}
    for name in set(own.listed) - kept:
        tx.delete(value_key(job_id, name))
    delete(tx, job_id, own, range(max(start, own.first), own.end))
    own.listed = [name for name in own.listed if name in kept]
    own.open = [number for number in own.open if number < start]
    own.first = own.end if start <= own.first else own.first
    own.generation += 1
    tx.save(job)


_encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(StepEntry).decode

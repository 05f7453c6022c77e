"""One step of a job, in the form that is stored, and what a suspended job waits for."""

from typing import Literal

from msgspec import Struct

from tarry._core.ids import series
from tarry._jobs.model.failure import Failure
from tarry._stores.contract import NewJob, State

MAX_STEPS = 10_000
MAX_CHILDREN = 100_000  # of one step

StepKind = Literal["step", "sleep", "receive", "call", "gather"]


class Undo(Struct, omit_defaults=True):
    """The job that undoes a step. Any process can enqueue it, without knowing its task."""

    job: NewJob  # it has no id until it is enqueued, and no payload until the step has its value
    parameter: str  # the one that takes the value
    state: State | None = None  # None until it is enqueued, and then READY until it has ended


class Children(Struct, omit_defaults=True):
    first: str  # the other ids follow it in order
    count: int
    # By position, the jobs that were there already, because a call was unique or had a key.
    duplicates: dict[int, str] = {}

    def ids(self) -> list[str]:
        own = series(self.first, self.count)
        return [self.duplicates.get(place, job_id) for place, job_id in enumerate(own)]


class ChildResult(Struct, array_like=True, gc=False):
    task: str
    state: State
    result: bytes | None  # as it is stored
    problem: str | None  # why it has no result


class StepEntry(Struct, omit_defaults=True, gc=False):
    """An entry of a job's step log. Its number is its place in the log."""

    name: str
    kind: StepKind = "step"
    state: State = State.SUCCEEDED  # or RUNNING, WAITING or FAILED
    started_at: float = 0.0
    finished_at: float = 0.0
    value: bytes | None = None  # as it is stored; see also `log.value_key`
    error: Failure | None = None
    error_class: str | None = None  # "module:name", once the step has used all its own attempts
    failures: int = 0
    key: str | None = None  # its idempotency key, until it has succeeded
    until: float | None = None  # the end of its sleep, its timeout or its backoff
    signals: list[str] = []  # the names that it waits for, and then the one that it took
    children: Children | None = None
    results: list[ChildResult] | None = None  # None also if they are too large to copy
    replays_children: bool = False  # its job was replayed, and its failed children are not yet
    undo: Undo | None = None

    @property
    def is_final(self) -> bool:
        """Whether a later run gets the same value or error, without doing the step again."""
        if self.state is State.FAILED:
            return self.kind != "step" or self.error_class is not None
        return self.state is State.SUCCEEDED


class Wait(Struct, omit_defaults=True, gc=False):
    """One reason for which a job is suspended. The job resumes when any of its waits is over."""

    number: int  # of the step
    name: str
    kind: StepKind
    until: float | None = None
    signals: list[str] = []
    for_children: bool = False
    fail_fast: bool = False  # one failed child ends the wait
    delay: float | None = None  # in place of `until`, for a run that does not know the store's time

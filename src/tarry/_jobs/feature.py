"""The seam between the life of a job and the features that take part in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._stores.contract import JobRow


class WorkerInfo(NamedTuple):
    id: str
    queues: tuple[str, ...]  # empty for all
    lease: float
    cron: bool
    intake: bool = True  # whether it takes messages from a broker


class Duty(NamedTuple):
    """Background work for a worker's own thread. An error is logged, and `step` is called again."""

    name: str
    step: Callable[[], float]  # returns the seconds until it should be called again
    channel: str | None = None  # a hint here brings the next call forward
    close: Callable[[], None] | None = None  # called on its thread when the worker stops


class Feature:
    """Hooks that take a `Change` are part of it: they may run twice, and must do no I/O.

    They also run in processes that know no task, such as `tarry cancel --url`, so what they need
    must be in the job's notes. A success calls them only if its notes are `linked`.
    """

    # The records that `repair_record` checks, and how many of each prefix in one pass.
    checked_records: Mapping[str, int] = {}

    def admit(self, change: Change, job: Entry, task: Definition) -> bool:
        """A guarded or once parked job is about to start. To stop it, move it and say False."""
        return True

    def never_started(self, change: Change, job: Entry) -> None:
        """An admitted job goes back to its queue, and its code has not run."""

    def leaving(self, change: Change, job: Entry) -> None:
        """The job is about to stop running, or to be cancelled in another state."""

    def ended(self, change: Change, job: Entry) -> None:
        """The job has become final."""

    def replayed(self, change: Change, job: Entry, was: JobRow) -> None:
        """A final job has been put back in line."""

    def pinned(self, jobs: Sequence[Entry]) -> set[str]:
        """Which of these jobs must not be pruned yet."""
        return set()

    def pruning(self, change: Change, job: Entry) -> None:
        """The job is about to be deleted."""

    def repair(self, change: Change, job: Entry) -> str | None:
        """If this waiting job waits for no reason, put that right and say what was wrong."""
        return None

    def repair_record(self, change: Change, key: str) -> str | None:
        """If one of `checked_records` is wrong, put that right and say what was wrong."""
        return None

    def duties(self, worker: WorkerInfo) -> list[Duty]:
        return []

    def has_drained(self, worker: WorkerInfo) -> bool:
        """False while it holds jobs for this worker that the store doesn't show yet."""
        return True

    def close(self) -> None:
        """The app is closing: release any threads and connections. It may be used again."""

"""How a run ended."""

from enum import StrEnum

import msgspec

from tarry._errors import SoftTimeout
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.requests import Write
from tarry._jobs.model.steps import Wait
from tarry._stores.contract import Success

MAX_CRASHES = 3

ROLLED_BACK = Failure("RolledBack", "the transaction of complete() was not committed")

RunKey = tuple[str, str]  # a job's id and its claim's token


class OutcomeKind(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # to be retried after `delay`, or never if that is None
    TIMED_OUT = "timed out"  # the same
    COMPLETED = "completed"  # it returned after complete(); a failure unless that was committed
    SKIPPED = "skipped"
    RELEASED = "released"  # back to its queue, with no attempt used
    SUSPENDED = "suspended"  # until one of its `waits` is over; no attempt is used
    SUSPECTED = "suspected"  # its child died while other jobs were in it too
    CRASHED = "crashed"  # its child died while it was alone there


class Outcome(msgspec.Struct, array_like=True):
    id: str
    token: str
    kind: OutcomeKind
    failure: Failure | None = None
    delay: float | None = None
    result: bytes | None = None
    attachment: bytes = b""  # for `Feature.on_attachment`
    files: list[str] = []
    breaker: str | None = None  # released because this breaker refused it
    never_started: bool = False  # released after it was admitted, and before its code ran
    crash_group: int | None = None  # its shared child died, so it becomes a suspect
    cut_off: bool = False  # released because its worker stopped while it ran
    result_error: str | None = None  # why its result could not be stored
    reported: bool = False  # the job's own process has logged the failure
    waits: list[Wait] = []
    writes: list[Write] = []  # which begin those waits
    restart: bytes | None = None  # the payload with which a suspended job starts again
    group_size: int | None = None  # it was in a group that crashed; see `JobMetadata`
    item_successes: list[Success] = []  # of a bulk task's run
    item_outcomes: "list[Outcome]" = []
    uncaught: list[int] = []  # the steps whose stored errors failed it
    saw_cancel: bool = False  # it returned after it had read that it was cancelled

    @property
    def ran_out_of_time(self) -> bool:
        """Whether a timeout of either kind ended it. Then the programs that it started must end."""
        soft = self.failure is not None and self.failure.type == SoftTimeout.__name__
        return soft or self.kind is OutcomeKind.TIMED_OUT

    @classmethod
    def unstarted(cls, job_id: str, token: str) -> "Outcome":
        return cls(job_id, token, OutcomeKind.RELEASED, never_started=True)

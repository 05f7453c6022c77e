"""What tarry keeps about a job beyond the store's columns. A plain job has no notes."""

import traceback

import msgspec

from tarry._core.checks import printable
from tarry._core.unknown_fields import encode_over, unknown_fields
from tarry._jobs.signals import Abort, Retry
from tarry._stores.contract import JobRow

MAX_ERROR_BYTES = 64 * 1024


class Failure(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    traceback: str = ""
    attempt: int = 0
    at: float = 0.0

    @classmethod
    def of(cls, error: BaseException, trace: bool = True) -> "Failure":
        message = _message(error)
        # A signal such as Retry says what to do. The error behind it says what went wrong.
        if isinstance(error, Retry) or (isinstance(error, Abort) and not message):
            cause = error.__cause__ if error.__suppress_context__ else error.__context__
            reason = None if cause is None else cls(type(cause).__name__, _message(cause))
            if reason and not (reason.message and reason.message in message):
                message = f"{message}: {reason}" if message else str(reason)
        return cls(type(error).__name__, _cut(message), _cut(_traceback(error) if trace else ""))

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


# An exception is the user's own object, so reading any part of it can raise.
def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message could not be read)"


def _traceback(error: BaseException) -> str:
    try:
        return "".join(traceback.format_exception(error))
    except Exception:
        frames = "".join(traceback.format_tb(error.__traceback__))
        last_line = f"{type(error).__name__}: {_message(error)}"
        return f"Traceback (most recent call last):\n{frames}{last_line}\n"


def _cut(text: str) -> str:
    """Escaped, and without its middle if too long: both ends of a traceback matter."""
    if len(text) > 2 * MAX_ERROR_BYTES:
        text = text[:MAX_ERROR_BYTES] + text[-MAX_ERROR_BYTES:]
    data = printable(text, keep="\n\t").encode()
    if len(data) > MAX_ERROR_BYTES:
        half = MAX_ERROR_BYTES // 2 - 8
        data = data[:half] + b" [cut] " + data[-half:]
    return data.decode(errors="ignore")


Reached = tuple[float, float | None, str]  # progress: done, total, message


class Notes(msgspec.Struct, omit_defaults=True):
    expires_at: float | None = None
    expires_in: float | None = None  # after enqueued_at, which the client cannot know
    keep: float | None = None  # the task's own, for whoever ends the job without knowing the task
    min_keep: float = 0  # it came from a broker, which may deliver it again for this long
    hidden: list[str] = []  # parameters that the dashboard and the CLI never show
    errors: list[Failure] = []
    progress: Reached | None = None
    reason: str | None = None  # why it was cancelled, or is to be when its run ends

    suspect: bool = False  # was in a child that crashed, so it runs apart from other jobs
    crash_group: int = 1  # a suspect shares its process with at most this many suspects in all
    crashes: int = 0  # while alone
    losses: int = 0  # leases lost
    on_trial: bool = False  # the only job on its worker that has lost leases before
    unsettled: bool = False  # ended in a caller's transaction; the features are yet to hear

    unique: str | None = None  # the record that it holds
    debounce: str | None = None
    limits: list[str] = []  # the records of the limits that it counts against
    parked: str | None = None  # the record that counts it as waiting, until it is claimed again
    after: list[str] = []
    order_only: list[str] = []  # those of `after` whose results the job does not receive
    awaiting: list[str] = []  # those of `after` that have not succeeded yet
    followers: int = 0  # how many jobs were ever enqueued after it
    blocked: bool = False  # cancelled by another job's failure, whose replay revives it
    batch: str | None = None
    callback_of: str | None = None
    steps: list[str] = []
    files: list[str] = []
    schedule: str | None = None
    tick: float | None = None

    @property
    def linked(self) -> bool:
        """Whether anything else has to change when this job ends or is pruned."""
        return bool(
            self.reason or self.unsettled or self.unique or self.debounce or self.limits
            or self.after or self.followers or self.batch or self.steps or self.files
            or self.schedule or self.parked
        )  # fmt: skip

    def dump(self) -> bytes:
        data = _encode(self)
        return b"" if data == b"{}" else data

    def write_to(self, row: JobRow) -> None:
        """Store these notes in the row, beside any fields that a later release put there."""
        if unknown_fields(row.notes, Notes):
            # Those fields may be the reason why the row is watched.
            row.notes, row.watched = encode_over(row.notes, self), row.watched or self.linked
        else:
            row.notes, row.watched = self.dump(), self.linked

    @staticmethod
    def load(data: bytes) -> "Notes":
        return _decode(data) if data else Notes()


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Notes).decode

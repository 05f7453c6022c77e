"""What tarry keeps about a job beyond the store's columns. A plain job has no notes."""

import traceback

import msgspec

from tarry._core.checks import printable

MAX_ERROR_BYTES = 64 * 1024


class Failure(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    traceback: str = ""
    attempt: int = 0
    at: float = 0.0

    @classmethod
    def of(cls, error: BaseException, trace: bool = True) -> "Failure":
        try:
            message = str(error)
        except Exception:
            message = "(its message could not be read)"
        text = "".join(traceback.format_exception(error)) if trace else ""
        return cls(type(error).__name__, _cut(message), _cut(text))

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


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

    suspect: bool = False  # was there when a child crashed, so it runs alone
    crashes: int = 0  # while alone
    losses: int = 0  # leases lost
    on_trial: bool = False  # the only job on its worker that has lost leases before
    unsettled: bool = False  # ended in a caller's transaction; the features are yet to hear

    unique: str | None = None  # the record that it holds
    debounce: str | None = None
    limits: list[str] = []  # the records of the limits that it counts against
    parked: str | None = None  # the record that counts it as waiting, until it is claimed again
    after: list[str] = []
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

    @staticmethod
    def load(data: bytes) -> "Notes":
        return _decode(data) if data else Notes()


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Notes).decode

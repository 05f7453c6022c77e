"""One error of a job, in the form that is stored."""

import traceback

import msgspec

from tarry._core.checks import printable
from tarry._jobs.model.control import Abort, Retry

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
        # Retry and Abort say what to do. The error behind it says what went wrong.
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
    """Escape the text, and cut its middle if it is too long. Both ends of a traceback matter."""
    if len(text) > 2 * MAX_ERROR_BYTES:
        text = text[:MAX_ERROR_BYTES] + text[-MAX_ERROR_BYTES:]
    data = printable(text, keep="\n\t").encode()
    if len(data) > MAX_ERROR_BYTES:
        half = MAX_ERROR_BYTES // 2 - 8
        data = data[:half] + b" [cut] " + data[-half:]
    return data.decode(errors="ignore")

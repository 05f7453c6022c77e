"""Exceptions that a job raises to say what should happen to it."""

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._guards.rules import JobSignal


class Retry(JobSignal):
    """Raise this in a job to fail the attempt and run again, whatever `retry_on` says.

    It uses an attempt. After the last one, the job fails.

    Args:
        message: Stored as the attempt's error, together with the error that caused it.
        delay: How long to wait. The default is the task's backoff.

    Example:
        raise tarry.Retry(delay=30) from error
    """

    def __init__(self, message: str = "", *, delay: Duration | None = None) -> None:
        if not isinstance(message, str):
            raise TypeError("give the delay by name: Retry(delay=30)")
        super().__init__(message)
        self.delay = None if delay is None else checks.seconds(delay, "delay")


class Snooze(JobSignal):
    """Raise this in a job to run it again later. It uses no attempt and stores no error.

    Args:
        delay: How long to wait, in seconds or as a `timedelta`.

    Example:
        if not report_is_ready():
            raise tarry.Snooze(60)
    """

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.delay = checks.seconds(delay, "delay")


class Abort(JobSignal):
    """Raise this in a job to fail it now, even if attempts are left. It can still be replayed.

    Example:
        raise tarry.Abort("the card was declined")
    """


class Suspended(BaseException):
    """Unwinds a job that has to wait. It is no `Exception`, so ordinary handlers let it pass."""

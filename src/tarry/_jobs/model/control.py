"""Exceptions that a job raises to say what should happen to it."""

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._guards.rules import JobSignal


class Retry(JobSignal):
    """Use up this attempt, and run again after `delay`, or after the task's backoff."""

    def __init__(self, message: str = "", *, delay: Duration | None = None) -> None:
        if not isinstance(message, str):
            raise TypeError("give the delay by name: Retry(delay=30)")
        super().__init__(message)
        self.delay = None if delay is None else checks.seconds(delay, "delay")


class Snooze(JobSignal):
    """Run again after `delay`, without using an attempt or recording an error."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.delay = checks.seconds(delay, "delay")


class Abort(JobSignal):
    """Fail now, whatever attempts are left."""

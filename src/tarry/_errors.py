"""Every error that tarry raises on purpose."""


class TarryError(Exception):
    """The base of all of tarry's errors."""


class ConfigError(TarryError, ValueError):
    """A URL, option or set-up that cannot work, so trying again will not help."""


class InvalidArgument(TarryError, TypeError, ValueError):
    """A value does not fit its parameter, or could not be stored and read back equal."""


class TooLarge(TarryError, ValueError):
    """Input is past one of the stated limits."""


class StoreUnavailable(TarryError):
    """The store refused, failed or did not answer in time. A write may have been applied."""


class BrokerUnavailable(StoreUnavailable):
    """The broker refused, failed or did not confirm in time. The job may still run."""


class JobNotFound(TarryError, LookupError):
    """No job has this id or key. It never existed, or it was pruned."""


class ScheduleNotFound(TarryError, LookupError):
    """No schedule has this name."""


class InvalidState(TarryError):
    """The job's state does not allow the request, such as replaying a running job."""


class JobFailed(TarryError):
    """The job whose result was asked for has failed."""


class JobCancelled(TarryError):
    """The job whose result was asked for was cancelled."""


class ResultTimeout(TarryError, TimeoutError):
    """The job had not ended when the wait for its result ran out."""


class SignalTimeout(TarryError, TimeoutError):
    """No signal came before the `timeout` of a `receive`."""


class ResultNotStored(TarryError):
    """The job succeeded, but what it returned could not be stored. The message says why."""


class SoftTimeout(TarryError):
    """Raised inside a job when its `soft_timeout` has passed, so that it can clean up.

    If the job does not catch it, the attempt fails like any other.
    """


class LeaseLost(TarryError):
    """A run no longer owns its job, so its write was refused, or a lock is no longer held."""


class DecryptionFailed(TarryError):
    """Stored data is encrypted with a key that this app lacks, or was altered."""


class FileGone(TarryError, FileNotFoundError):
    """A `File` has been deleted, because no job referred to it any more."""


class LockTimeout(TarryError, TimeoutError):
    """A lock, or another caller's cache load, was not free within `wait`."""


class CircuitOpen(TarryError):
    """A breaker refused the call. `retry_after` is the time until it may admit one."""

    def __init__(self, breaker: str, retry_after: float) -> None:
        super().__init__(breaker, retry_after)
        self.breaker = breaker
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"breaker {self.breaker!r} is open; try again in {self.retry_after:.1f} s"

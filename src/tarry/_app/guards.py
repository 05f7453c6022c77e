"""The app's locks and breakers."""

from functools import partial

from tarry._app.base import AppBase
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._core.offload import Offload
from tarry._guards import rules
from tarry._guards.breaker import Breaker
from tarry._guards.breaker_record import BreakerSettings
from tarry._guards.local_breakers import LocalBreakers
from tarry._guards.lock import LEASE, WAIT, Lock
from tarry._guards.per_process import PerProcess
from tarry._guards.waiters import LockWaiters
from tarry._jobs.state.hooks import Feature

_MAX_FAILURES = 1000  # the record holds the time of each


class _GuardState(Feature):
    def __init__(
        self, waiters: PerProcess[LockWaiters], breakers: PerProcess[LocalBreakers]
    ) -> None:
        self.waiters, self.breakers = waiters, breakers
        # These are not the app's threads. Those fail waiting calls in an outage, and a breaker must
        # keep working then.
        self.offload = Offload()

    def close(self) -> None:
        self.waiters.close()
        self.breakers.close()


class GuardMethods(AppBase):
    def _set_up_guards(self) -> None:
        core = self._core
        self._guards = _GuardState(
            PerProcess(core, partial(LockWaiters, core.offload)),
            PerProcess(core, partial(LocalBreakers, core)),
        )
        self._engine.features.append(self._guards)

    def lock(self, name: str, *, wait: Duration | None = WAIT, lease: Duration = LEASE) -> Lock:
        """Return a lock that excludes every thread, task and process that uses this store.

        Args:
            name: Up to 255 bytes. Locks with the same name are the same lock.
            wait: How long to wait for it before `LockTimeout`. 0 tries once; None is for ever.
            lease: How long it stays taken after its holder dies. A live holder renews it.

        Raises:
            InvalidArgument: The name is empty, or `lease` is below 0.1 s.

        Example:
            with app.lock("payroll", wait=5):
                run_payroll()
        """
        return Lock(self._guards.waiters, name, wait, lease)

    def breaker(
        self,
        name: str,
        *,
        failures: int = 5,
        window: Duration = 60,
        reset: Duration = 30,
        successes: int = 1,
        probe_timeout: Duration = 30,
        on: rules.Errors | rules.Matcher = Exception,
    ) -> Breaker:
        """Return a circuit breaker whose state all processes on this store share.

        While it is open, calls raise `CircuitOpen`. After `reset` it lets one call through at a
        time, as a probe. Durations are seconds or a `timedelta`.

        Args:
            name: Up to 255 bytes. Breakers with the same name are the same breaker.
            failures: This many failures within `window` open it. At most 1,000.
            window: How long a failure counts.
            reset: How long it stays open before the first probe.
            successes: This many successful probes in a row close it.
            probe_timeout: How long to wait for a probe before another one may start.
            on: The errors that count: a class, several, or a function of the error.

        Raises:
            InvalidArgument: An argument has a wrong type or value.

        Example:
            @app.breaker("central", failures=3, on=OSError)
            def fetch_name(user: int) -> str: ...
        """
        settings = BreakerSettings(
            checks.whole(failures, "failures", 1, _MAX_FAILURES),
            checks.seconds(window, "window", zero=False),
            checks.seconds(reset, "reset", zero=False),
            checks.whole(successes, "successes", 1),
            checks.seconds(probe_timeout, "probe_timeout", zero=False),
        )
        name, guards = checks.name(name, "a breaker's name"), self._guards
        return Breaker(guards.breakers, guards.offload, name, settings, rules.failures(on))

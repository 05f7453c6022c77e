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
from tarry._jobs.feature import Feature
from tarry._jobs.features.breakers import RefusedJobs

_MAX_FAILURES = 1000  # the record holds the time of each


class _GuardState(Feature):
    def __init__(
        self, waiters: PerProcess[LockWaiters], breakers: PerProcess[LocalBreakers]
    ) -> None:
        self.waiters, self.breakers = waiters, breakers
        # Not the app's, which fails waiting calls in an outage, when a breaker has to go on.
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
        # Ahead of the limits, which forget where a job was parked.
        self._engine.features[:0] = [RefusedJobs(self._engine), self._guards]

    def lock(self, name: str, *, wait: Duration | None = WAIT, lease: Duration = LEASE) -> Lock:
        """A lock for the whole cluster, renewed while it is held.

        Taking it raises `LockTimeout` after `wait`, or with None waits for ever. If its holder
        dies, it is free after `lease`.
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
        """A circuit breaker for the whole cluster, which `failures` within `window` open.

        After `reset` it admits one probe at a time, and `successes` of those in a row close it.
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

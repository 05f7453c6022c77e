"""Single flight: the callers of one key in one process share one lookup and one load.

The first caller is the leader and does the work. The others are followers and wait for it.
"""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from tarry._cache.address import CacheAddress
from tarry._cache.local_tier import LocalEntry

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_MAX_REFRESHES = 16  # in the background at once
_MAX_BACKOFFS = 1000
_MIN_BACKOFF, _MAX_BACKOFF = 0.1, 2.0
_FORGET_FAILURES_AFTER = 60.0
_BUSY_BACKOFF = 0.25  # before checking again on another process's refresh

loading: ContextVar["tuple[SingleFlight, ...]"] = ContextVar("tarry.cache.loading", default=())


class OneShotEvent:
    """Fires once, for waiters on any thread or loop."""

    def __init__(self) -> None:
        self.fired = False
        self.listeners: dict[Callable[[], None], None] = {}

    def fire(self) -> None:
        self.fired = True
        while self.listeners:
            with suppress(KeyError):  # another thread took the last one
                self.listeners.popitem()[0]()

    def listen(self, listener: Callable[[], None]) -> None:
        self.listeners[listener] = None
        if self.fired:
            self.fire()


class LoadFailure(NamedTuple):
    error: Exception
    traceback: TracebackType | None

    def with_own_traceback(self) -> Exception:
        """The error with its first traceback. Otherwise each `raise` would add more frames."""
        return self.error.with_traceback(self.traceback)


class SingleFlight(OneShotEvent):
    """One shared load. It fires with a value, a failure, or neither if callers must try again."""

    entry: LocalEntry | None = None
    value: Any = None  # decoded for the leader
    failure: LoadFailure | None = None
    last: LocalEntry | None = None  # an expired value to fall back on
    outdated = False  # invalidated while it was under way
    loaded = False  # it ran the loader
    lease = ""  # the token of the lease that it held or waited for, if any
    holds_lease = False
    reported = False  # its failure has been logged
    followers = 0
    began = 0.0  # when its loader started
    wake: OneShotEvent | None = None  # while it waits for another process
    loop: "AbstractEventLoop | None" = None

    def __init__(
        self, address: CacheAddress, registry: "dict[str, SingleFlight] | None" = None
    ) -> None:
        super().__init__()
        self.address, self.key, self._registry = address, address.key, registry

    def complete(self) -> None:
        if not self.fired:
            # In a race this may remove a newer flight. The lease then still prevents a second load.
            if self._registry and self._registry.get(self.key) is self:
                self._registry.pop(self.key, None)
            self.fire()


class LoadBackoff(NamedTuple):
    names: tuple[str, ...]
    until: float
    failures: int  # in a row
    failure: LoadFailure | None


class SingleFlightGroup:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight: dict[str, SingleFlight] = {}
        self._backoffs: dict[str, LoadBackoff] = {}
        self.direct_reads: dict[str, object] = {}
        # Refreshes are kept separately, so that no caller waits for one while the old value can be
        # served.
        self._refreshes: dict[str, SingleFlight] = {}

    def join(self, address: CacheAddress) -> tuple[SingleFlight, bool]:
        """The address's flight, and whether the caller is to lead it."""
        with self._lock:
            flight = self._in_flight.get(key := address.key)
            if flight and address.accepts("", flight.address.tags):
                flight.followers += 1
                return flight, False
            flight = self._in_flight[key] = SingleFlight(address, self._in_flight)
            return flight, True

    def start_direct_read(self, key: str) -> bool:
        """Whether the caller may read without a flight. It must then remove `key` from
        `direct_reads`.
        """
        mine = object()
        return key not in self._in_flight and self.direct_reads.setdefault(key, mine) is mine

    def start_refresh(self, address: CacheAddress, background: bool) -> SingleFlight | None:
        """A flight to refresh a value that can still be served. None if no refresh should start."""
        with self._lock:
            backoff = self._backoffs.get(key := address.key)
            if key in self._refreshes or (backoff and monotonic() < backoff.until):
                return None
            if background and len(self._refreshes) >= _MAX_REFRESHES:
                return None
            flight = self._refreshes[key] = SingleFlight(address, self._refreshes)
            return flight

    def backoff(self, address: CacheAddress) -> LoadBackoff | None:
        return self._backoffs.get(address.key) if self._backoffs else None

    def record_failure(self, flight: SingleFlight, failure: LoadFailure) -> None:
        """After the second failure in a row, back off for a time that doubles with each failure."""
        if not flight.outdated:
            before = self.backoff(flight.address)
            failures = before.failures if before else 0
            delay = min(_MIN_BACKOFF * 2 ** min(failures - 1, 10), _MAX_BACKOFF) if failures else 0
            self._back_off(flight.address, delay, failures + 1, failure if delay else None)

    def record_busy(self, address: CacheAddress) -> None:
        before = self.backoff(address)
        self._back_off(address, _BUSY_BACKOFF, before.failures if before else 0, None)

    def record_success(self, address: CacheAddress) -> None:
        if self._backoffs:
            with self._lock:
                self._backoffs.pop(address.key, None)

    def clear_backoffs(self) -> None:
        with self._lock:
            self._backoffs = {}

    def _back_off(
        self, address: CacheAddress, delay: float, failures: int, failure: LoadFailure | None
    ) -> None:
        with self._lock:
            self._backoffs.pop(key := address.key, None)
            self._backoffs[key] = LoadBackoff(address.names, monotonic() + delay, failures, failure)
            if len(self._backoffs) > _MAX_BACKOFFS:
                del self._backoffs[next(iter(self._backoffs))]

    def drop(self, names: Collection[str]) -> None:
        """Later callers must not join a flight that began before an invalidation."""

        def affected(own: tuple[str, ...]) -> bool:
            return any(name in names for name in own)

        with self._lock:
            self._backoffs = {
                key: it for key, it in self._backoffs.items() if not affected(it.names)
            }
            flights = [flight for flight in self._all() if affected(flight.address.names)]
            for flight in flights:
                self._in_flight.pop(flight.key, None)
        for flight in flights:
            flight.outdated = True
            if wake := flight.wake:
                wake.fire()

    def clean_up(self) -> None:
        """Forget old errors, and complete the flights whose event loop has stopped."""
        now = monotonic()
        with self._lock:
            self._backoffs = {
                key: backoff if now < backoff.until else backoff._replace(failure=None)
                for key, backoff in self._backoffs.items()
                if now < backoff.until + _FORGET_FAILURES_AFTER
            }
        for flight in self._all():
            if flight.loop and not flight.loop.is_running():
                flight.complete()

    def _all(self) -> list[SingleFlight]:
        return [*self._in_flight.copy().values(), *self._refreshes.copy().values()]

    def __bool__(self) -> bool:
        return bool(self._in_flight)

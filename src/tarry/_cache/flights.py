"""Callers of one key in one process share one trip to the store and the loader: a flight."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from tarry._cache.address import Address
from tarry._cache.local import Held

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_MOST_REFRESHES = 16  # in the background at once
_MOST_PAUSES = 1000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_FORGIVEN_AFTER = 60.0
_BUSY_PAUSE = 0.25  # before asking again how another process's refresh is doing

loading: ContextVar["tuple[Flight, ...]"] = ContextVar("tarry.cache.loading", default=())


class Signal:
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


class Failure(NamedTuple):
    error: Exception
    traceback: TracebackType | None

    def again(self) -> Exception:
        """Each raise would otherwise add its frames to the last one's."""
        return self.error.with_traceback(self.traceback)


class Flight(Signal):
    """It fires with a value, with a failure, or with neither if its callers must try again."""

    held: Held | None = None
    value: Any = None  # decoded for the leader
    failure: Failure | None = None
    last: Held | None = None  # an expired value to fall back on
    outdated = False  # invalidated while it was under way
    loaded = False  # it ran the loader
    lease = ""  # the token of the lease that it held or waited for, if it came to that
    holds_lease = False
    reported = False  # its failure has been logged
    followers = 0
    began = 0.0  # its load
    wake: Signal | None = None  # while it waits for another process
    loop: "AbstractEventLoop | None" = None

    def __init__(self, address: Address, roster: "dict[str, Flight] | None" = None) -> None:
        super().__init__()
        self.address, self.key, self._roster = address, address.key, roster

    def land(self) -> None:
        if not self.fired:
            # At worst a race unlists a successor, which then meets other callers at the lease.
            if self._roster and self._roster.get(self.key) is self:
                self._roster.pop(self.key, None)
            self.fire()


class Pause(NamedTuple):
    names: tuple[str, ...]
    until: float
    failures: int  # in a row
    failure: Failure | None


class Flights:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flying: dict[str, Flight] = {}
        self._pauses: dict[str, Pause] = {}
        self.glancing: dict[str, object] = {}
        # Apart, so that nobody waits for a refresh while the old value will do.
        self._refreshes: dict[str, Flight] = {}

    def join(self, address: Address) -> tuple[Flight, bool]:
        """The address's flight, and whether the caller is to lead it."""
        with self._lock:
            flight = self._flying.get(key := address.key)
            if flight and address.accepts("", flight.address.stamps):
                flight.followers += 1
                return flight, False
            flight = self._flying[key] = Flight(address, self._flying)
            return flight, True

    def reserve_glance(self, key: str) -> bool:
        """Whether the caller may ask the store alone. If so it removes `key` from `glancing`."""
        mine = object()
        return key not in self._flying and self.glancing.setdefault(key, mine) is mine

    def elect(self, address: Address, background: bool) -> Flight | None:
        """A flight to refresh a value that can still be served, if one is called for."""
        with self._lock:
            pause = self._pauses.get(key := address.key)
            if key in self._refreshes or (pause and monotonic() < pause.until):
                return None
            if background and len(self._refreshes) >= _MOST_REFRESHES:
                return None
            flight = self._refreshes[key] = Flight(address, self._refreshes)
            return flight

    def pause(self, address: Address) -> Pause | None:
        return self._pauses.get(address.key) if self._pauses else None

    def note_failure(self, flight: Flight, failure: Failure) -> None:
        """One failure may be bad luck. From the second on, the loader gets a growing rest."""
        if not flight.outdated:
            before = self.pause(flight.address)
            failures = before.failures if before else 0
            rest = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE) if failures else 0
            self._rest(flight.address, rest, failures + 1, failure if rest else None)

    def note_busy(self, address: Address) -> None:
        before = self.pause(address)
        self._rest(address, _BUSY_PAUSE, before.failures if before else 0, None)

    def note_success(self, address: Address) -> None:
        if self._pauses:
            with self._lock:
                self._pauses.pop(address.key, None)

    def forgive(self) -> None:
        with self._lock:
            self._pauses = {}

    def _rest(self, address: Address, rest: float, failures: int, failure: Failure | None) -> None:
        with self._lock:
            self._pauses.pop(key := address.key, None)
            self._pauses[key] = Pause(address.names, monotonic() + rest, failures, failure)
            if len(self._pauses) > _MOST_PAUSES:
                del self._pauses[next(iter(self._pauses))]

    def drop(self, names: Collection[str]) -> None:
        """Later callers must not join a flight that began before an invalidation."""

        def hit(own: tuple[str, ...]) -> bool:
            return any(name in names for name in own)

        with self._lock:
            self._pauses = {key: it for key, it in self._pauses.items() if not hit(it.names)}
            flights = [flight for flight in self._all() if hit(flight.address.names)]
            for flight in flights:
                self._flying.pop(flight.key, None)
        for flight in flights:
            flight.outdated = True
            if wake := flight.wake:
                wake.fire()

    def tidy(self) -> None:
        """Let go of old errors, and of flights whose event loop has stopped under them."""
        now = monotonic()
        with self._lock:
            self._pauses = {
                key: pause if now < pause.until else pause._replace(failure=None)
                for key, pause in self._pauses.items()
                if now < pause.until + _FORGIVEN_AFTER
            }
        for flight in self._all():
            if flight.loop and not flight.loop.is_running():
                flight.land()

    def _all(self) -> list[Flight]:
        return [*self._flying.copy().values(), *self._refreshes.copy().values()]

    def __bool__(self) -> bool:
        return bool(self._flying)

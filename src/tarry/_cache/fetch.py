"""What a caller does: take the local value, or else lead or follow the key's flight."""

import logging
import math
from time import monotonic
from typing import Any

from tarry._cache.flights import Failure, Flight, loading
from tarry._cache.local import Held
from tarry._cache.manners import Manner
from tarry._cache.request import UNDECODABLE, Copy, Request
from tarry._cache.site import Site
from tarry._cache.trip import Trip, servable
from tarry._core.checks import printable
from tarry._errors import ConfigError, LockTimeout, TarryError

log = logging.getLogger("tarry")

MISSING: Any = object()


class Fetch:
    def __init__(self, site: Site, request: Request, manner: Manner, *, loads: bool = True) -> None:
        self.site, self.request, self.manner = site, request, manner
        source = request.source
        self.policy = policy = source.policy
        self.counts = site.stats.counts(source.name, source.folder, policy if loads else None)
        self.arrived = monotonic()
        # The answer must reflect every invalidation before this. Inside a loader it is about to
        # be cached again, where a second's lag would last for a whole TTL.
        self.outer = loading.get()
        self.since = self.outer[-1].began if self.outer else -math.inf
        if policy.strict:
            self.since = self.arrived
        self.value: Any = MISSING
        self.held: Held | None = None  # what was served, if it came without a wait

    async def get_or_load(self) -> Any:
        site, request, counts = self.site, self.request, self.counts
        held, value, key = self._local(), MISSING, request.address.key
        if held:
            value = await self._take(held)
        elif site.awake and site.flights.reserve_glance(key):
            # A caller who is alone with a key that the store has is spared the cost of a flight.
            try:
                held, value = await self._glance()
            finally:
                del site.flights.glancing[key]
        if held and value is not MISSING:
            return await self._hit(held, value)
        self._refuse_reentry()
        replacing, deadline = held.id if held else None, self.arrived + self.policy.wait
        while True:
            flight, leads = site.flights.join(request.address)
            if leads:
                trip = Trip(site, request, self.manner, counts, flight, replacing, deadline)
                await self.manner.lead(flight, trip.run(), apart=request.copy is not None)
            else:
                await self._follow(flight, deadline)
            if flight.failure:
                counts.avoided += not (leads and flight.loaded)
                return await self._fall_back(flight, flight.failure)
            held = flight.held
            if held and (leads or self._current(flight, held)):
                value = flight.value if leads else await self._take(held)
                if value is MISSING:
                    replacing = held.id
                    continue
                if not flight.lease:
                    return await self._hit(held, value)
                counts.misses += 1
                counts.avoided += not (leads and flight.loaded)
                return value
            if not held and monotonic() >= deadline and (flight.lease or not flight.fired):
                counts.timeouts += 1
                error = LockTimeout(
                    f"{request.source.name} was still being loaded by another caller after "
                    f"{self.policy.wait:g} s. Raise wait=, or allow an old value with stale="
                )
                return await self._fall_back(flight, Failure(error, None))
            if site.closed:
                return MISSING

    async def get(self) -> Any:
        """A fresh value, or MISSING."""
        held = self._local()
        value = await self._take(held) if held else MISSING
        if value is MISSING:
            if not self.site.awake:
                await self.manner.io(self.site.wake)
            _, value = await self._glance()
        self.counts.hits += value is not MISSING
        self.counts.misses += value is MISSING
        return value

    async def refresh(self) -> Any:
        self._refuse_reentry()
        flight = Flight(self.request.address)
        await Trip(self.site, self.request, self.manner, self.counts, flight).force()
        return flight.value

    def _local(self) -> Held | None:
        tier, address = self.site.tier, self.request.address
        held = None if self.policy.strict else tier.get(address.name)
        if held is None or not address.accepts(held.call, held.names):
            return None
        if self.arrived >= tier.trusted_until and not held.provisional:
            return None
        if max(tier.synced, held.as_of) < self.since and not self.site.down:
            return None
        held.used = True
        return held if servable(self.site, self.request, held, self.arrived) else None

    async def _glance(self) -> tuple[Held | None, Any]:
        site, request, tier = self.site, self.request, self.site.tier
        version = tier.version
        held = None if site.down else (await self.manner.io(site.look, request.address))[1]
        if held is None or not servable(site, request, held, held.as_of):
            return None, MISSING
        value = await self._take(held)
        if value is not MISSING and tier.capacity and not self.policy.strict:
            held.decoded_as(value, request.source.codec, site.core.codec, self.policy.copy)
            tier.keep(held, version)
        return held, value

    async def _follow(self, flight: Flight, deadline: float) -> None:
        await self.manner.wait(flight, deadline)
        # `wait` limits the wait for a load. Asking the store has a limit of its own.
        while not flight.fired and not flight.lease:
            await self.manner.wait(flight, monotonic() + 0.01)

    def _current(self, flight: Flight, held: Held) -> bool:
        """Whether a follower may have the flight's value."""
        return held.as_of >= (self.arrived if flight.outdated else self.since)

    async def _take(self, held: Held) -> Any:
        source = self.request.source
        if held.shared and held.codec is source.codec and (held.frozen or not self.policy.copy):
            return held.value
        try:
            return await self.manner.decode(source.codec, held.data, source.what)
        except UNDECODABLE:
            return MISSING

    async def _hit(self, held: Held, value: Any) -> Any:
        """Serve a value that is at hand, and see to its refresh if that is due."""
        self.counts.hits += 1
        self.held, left = held, held.fresh_until - monotonic()
        if left > 0 and (held.provisional or not (held.due or self.policy.due(left, held.took))):
            return value
        site, request, held.due = self.site, self.request, False
        flight = site.flights.elect(request.address, background=request.copy is not None)
        if flight:
            trip = Trip(site, request, self.manner, self.counts, flight, held.id)
            if request.copy:
                self._refresh_apart(trip, request)
            else:
                await self.manner.lead(flight, trip.run(), apart=False)
                if flight.held:
                    return flight.value
                self._report(flight.failure)
        self.counts.stale += left <= 0
        return value

    def _refresh_apart(self, trip: Trip, request: Request) -> None:
        assert request.copy
        carried = self.site.core.carried

        async def travel(copy: Copy) -> None:
            trip.request = request._replace(loader=await copy(self.manner))
            await trip.run()

        async def refresh(copy: Copy, captured: Any) -> None:
            try:
                await self.manner.carrying(carried, captured, lambda: travel(copy))
                self._report(trip.flight.failure)
            except Exception as error:
                give_up(error)
            finally:
                trip.flight.land()

        def give_up(error: Exception) -> None:
            self.site.flights.note_busy(request.address)
            self._report(Failure(error, None))

        started = False
        try:
            work = refresh(request.copy(), {} if self.policy.shared else carried.capture())
            if not (started := self.manner.spawn(trip.flight, work)):
                work.close()
        except TarryError as error:
            give_up(error)
        finally:
            if not started:
                trip.flight.land()

    async def _fall_back(self, flight: Flight, failure: Failure) -> Any:
        last, allowed = flight.last, self.policy.stale_if_error
        if last and allowed and not flight.outdated and monotonic() < last.fresh_until + allowed:
            value = await self._take(last)
            if value is not MISSING:
                self.counts.misses += 1
                if flight.loaded and not flight.reported:
                    flight.reported = True
                    self._report(failure)
                return value
        self.counts.misses += 1
        raise failure.again()

    def _report(self, failure: Failure | None) -> None:
        if failure:
            name = printable(self.request.source.name)
            log.warning("Serving the old value of %s: it failed", name, exc_info=failure.error)

    def _refuse_reentry(self) -> None:
        address = self.request.address
        for flight in self.outer:
            if flight.address.name == address.name and not flight.fired:
                raise ConfigError(
                    f"the loader of {self.request.source.name} asked for the very key that it is "
                    "loading, and would wait for itself"
                )

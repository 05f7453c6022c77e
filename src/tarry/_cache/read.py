"""What one caller does: take the local value, or else lead or follow the key's load."""

import logging
import math
from time import monotonic
from typing import Any

from tarry._cache.io_backend import IOBackend
from tarry._cache.load import CacheLoad, is_servable
from tarry._cache.local_tier import LocalEntry
from tarry._cache.request import UNDECODABLE, CacheRequest, LoaderFactory
from tarry._cache.runtime import CacheRuntime
from tarry._cache.single_flight import LoadFailure, SingleFlight, loading
from tarry._core.checks import printable
from tarry._errors import ConfigError, LockTimeout, TarryError

log = logging.getLogger("tarry")

MISSING: Any = object()


class CacheRead:
    def __init__(
        self, runtime: CacheRuntime, request: CacheRequest, io: IOBackend, *, loads: bool = True
    ) -> None:
        self.runtime, self.request, self.io = runtime, request, io
        spec = request.spec
        self.policy = policy = spec.policy
        self.counts = runtime.stats.counts(spec.name, spec.prefix, policy if loads else None)
        self.arrived = monotonic()
        # The answer must reflect every invalidation before `since`. Inside a loader the answer is
        # cached again, so a delay of one second would last for a whole TTL.
        self.outer = loading.get()
        self.since = self.outer[-1].began if self.outer else -math.inf
        if policy.strict:
            self.since = self.arrived
        self.value: Any = MISSING
        self.entry: LocalEntry | None = None  # what was served, if it came without a wait

    async def get_or_load(self) -> Any:
        runtime, request, counts = self.runtime, self.request, self.counts
        entry, value, key = self._local_entry(), MISSING, request.address.key
        if entry:
            value = await self._value_of(entry)
        elif runtime.polling and runtime.flights.start_direct_read(key):
            # The only caller of a key reads the store directly, which costs less than a flight.
            try:
                entry, value = await self._read_directly()
            finally:
                del runtime.flights.direct_reads[key]
        if entry and value is not MISSING:
            return await self._serve_hit(entry, value)
        self._refuse_recursion()
        replacing, deadline = entry.id if entry else None, self.arrived + self.policy.wait
        while True:
            flight, is_leader = runtime.flights.join(request.address)
            if is_leader:
                load = CacheLoad(runtime, request, self.io, counts, flight, replacing, deadline)
                await self.io.run_as_leader(
                    flight, load.run(), shielded=request.copy_arguments is not None
                )
            else:
                await self._wait_for(flight, deadline)
            if flight.failure:
                counts.avoided += not (is_leader and flight.loaded)
                return await self._fall_back(flight, flight.failure)
            entry = flight.entry
            if entry and (is_leader or self._is_current(flight, entry)):
                value = flight.value if is_leader else await self._value_of(entry)
                if value is MISSING:
                    replacing = entry.id
                    continue
                if not flight.lease:
                    return await self._serve_hit(entry, value)
                counts.misses += 1
                counts.avoided += not (is_leader and flight.loaded)
                return value
            if not entry and monotonic() >= deadline and (flight.lease or not flight.fired):
                counts.timeouts += 1
                error = LockTimeout(
                    f"{request.spec.name} was still being loaded by another caller after "
                    f"{self.policy.wait:g} s. Raise wait=, or allow an old value with stale="
                )
                return await self._fall_back(flight, LoadFailure(error, None))
            if runtime.closed:
                return MISSING

    async def get(self) -> Any:
        """A fresh value, or MISSING."""
        entry = self._local_entry()
        value = await self._value_of(entry) if entry else MISSING
        if value is MISSING:
            if not self.runtime.polling:
                await self.io.call_store(self.runtime.start_polling)
            _, value = await self._read_directly()
        self.counts.hits += value is not MISSING
        self.counts.misses += value is MISSING
        return value

    async def refresh(self) -> Any:
        self._refuse_recursion()
        flight = SingleFlight(self.request.address)
        await CacheLoad(self.runtime, self.request, self.io, self.counts, flight).force()
        return flight.value

    def _local_entry(self) -> LocalEntry | None:
        tier, address = self.runtime.tier, self.request.address
        entry = None if self.policy.strict else tier.get(address.name)
        if entry is None or not address.accepts(entry.call_hash, entry.names):
            return None
        if self.arrived >= tier.trusted_until and not entry.local_only:
            return None
        if max(tier.polled_at, entry.as_of) < self.since and not self.runtime.down:
            return None
        entry.used = True
        return entry if is_servable(self.runtime, self.request, entry, self.arrived) else None

    async def _read_directly(self) -> tuple[LocalEntry | None, Any]:
        runtime, request, tier = self.runtime, self.request, self.runtime.tier
        version = tier.version
        entry = (
            None if runtime.down else (await self.io.call_store(runtime.lookup, request.address))[1]
        )
        if entry is None or not is_servable(runtime, request, entry, entry.as_of):
            return None, MISSING
        value = await self._value_of(entry)
        if value is not MISSING and tier.capacity and not self.policy.strict:
            entry.keep_decoded(value, request.spec.codec, runtime.core.codec, self.policy.copy)
            tier.put(entry, version)
        return entry, value

    async def _wait_for(self, flight: SingleFlight, deadline: float) -> None:
        await self.io.wait(flight, deadline)
        # `wait` limits the wait for a load. Asking the store has a limit of its own.
        while not flight.fired and not flight.lease:
            await self.io.wait(flight, monotonic() + 0.01)

    def _is_current(self, flight: SingleFlight, entry: LocalEntry) -> bool:
        """Whether a follower may have the flight's value."""
        return entry.as_of >= (self.arrived if flight.outdated else self.since)

    async def _value_of(self, entry: LocalEntry) -> Any:
        spec = self.request.spec
        if (
            entry.has_value
            and entry.codec is spec.codec
            and (entry.immutable or not self.policy.copy)
        ):
            return entry.value
        try:
            return await self.io.decode(spec.codec, entry.data, spec.what)
        except UNDECODABLE:
            return MISSING

    async def _serve_hit(self, entry: LocalEntry, value: Any) -> Any:
        """Serve a value that is available now, and refresh it if that is due."""
        self.counts.hits += 1
        self.entry, left = entry, entry.fresh_until - monotonic()
        if left > 0 and (
            entry.local_only
            or not (entry.refresh_due or self.policy.should_refresh_early(left, entry.load_time))
        ):
            return value
        runtime, request, entry.refresh_due = self.runtime, self.request, False
        flight = runtime.flights.start_refresh(
            request.address, background=request.copy_arguments is not None
        )
        if flight:
            load = CacheLoad(runtime, request, self.io, self.counts, flight, entry.id)
            if request.copy_arguments:
                self._refresh_in_background(load, request)
            else:
                await self.io.run_as_leader(flight, load.run(), shielded=False)
                if flight.entry:
                    return flight.value
                self._log_failure(flight.failure)
        self.counts.stale += left <= 0
        return value

    def _refresh_in_background(self, load: CacheLoad, request: CacheRequest) -> None:
        assert request.copy_arguments
        carried = self.runtime.core.carried

        async def run_load(copy: LoaderFactory) -> None:
            load.request = request._replace(loader=await copy(self.io))
            await load.run()

        async def refresh(copy: LoaderFactory, captured: Any) -> None:
            try:
                await self.io.run_with_carried(carried, captured, lambda: run_load(copy))
                self._log_failure(load.flight.failure)
            except Exception as error:
                report_failure(error)
            finally:
                load.flight.complete()

        def report_failure(error: Exception) -> None:
            self.runtime.flights.record_busy(request.address)
            self._log_failure(LoadFailure(error, None))

        started = False
        try:
            work = refresh(
                request.copy_arguments(), {} if self.policy.shared else carried.capture()
            )
            if not (started := self.io.spawn(load.flight, work)):
                work.close()
        except TarryError as error:
            report_failure(error)
        finally:
            if not started:
                load.flight.complete()

    async def _fall_back(self, flight: SingleFlight, failure: LoadFailure) -> Any:
        last, allowed = flight.last, self.policy.stale_if_error
        if last and allowed and not flight.outdated and monotonic() < last.fresh_until + allowed:
            value = await self._value_of(last)
            if value is not MISSING:
                self.counts.misses += 1
                if flight.loaded and not flight.reported:
                    flight.reported = True
                    self._log_failure(failure)
                return value
        self.counts.misses += 1
        raise failure.with_own_traceback()

    def _log_failure(self, failure: LoadFailure | None) -> None:
        if failure:
            name = printable(self.request.spec.name)
            log.warning("Serving the old value of %s: it failed", name, exc_info=failure.error)

    def _refuse_recursion(self) -> None:
        address = self.request.address
        for flight in self.outer:
            if flight.address.name == address.name and not flight.fired:
                raise ConfigError(
                    f"the loader of {self.request.spec.name} asked for the very key that it is "
                    "loading, and would wait for itself"
                )

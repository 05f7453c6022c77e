"""What a flight's leader does: read the store, and on a miss load or wait for another process."""

import logging
import math
from collections.abc import AsyncIterator, Iterator
from contextvars import Context, copy_context
from time import monotonic
from typing import Any

from tarry._cache import entries, invalidation
from tarry._cache.copies.copier import NotLoaded
from tarry._cache.entries import LoadLease, LookupResult, NewEntry
from tarry._cache.io_backend import SYNC_IO, IOBackend
from tarry._cache.local_tier import LocalEntry
from tarry._cache.policy import MAX_VALUE_BYTES
from tarry._cache.quota import OVERHEAD
from tarry._cache.request import UNDECODABLE, CacheRequest, CacheSpec
from tarry._cache.runtime import CacheRuntime
from tarry._cache.single_flight import LoadFailure, SingleFlight, loading
from tarry._cache.stats import CacheCounters
from tarry._cache.warn_once import warn_once
from tarry._core.ids import new_id
from tarry._errors import StoreUnavailable
from tarry._stores.contract import Transaction

log = logging.getLogger("tarry")

_LOCAL_ONLY_TTL = 1.0  # how long a value that is not in the store is served


class CacheLoad:
    """One attempt to get a value, for all the callers that share `flight`.

    `replacing` is the id of an entry that must not be used, because it needs a refresh or does not
    decode. `deadline` ends the wait for another process's load. A refresh has no deadline, and does
    not wait.
    """

    def __init__(
        self,
        runtime: CacheRuntime,
        request: CacheRequest,
        io: IOBackend,
        counts: CacheCounters,
        flight: SingleFlight,
        replacing: str | None = None,
        deadline: float | None = None,
    ) -> None:
        self.runtime, self.request, self.io, self.counts = runtime, request, io, counts
        self.flight, self.replacing, self.deadline = flight, replacing, deadline
        self.address, self.policy = request.address, request.spec.policy
        self.version = 0  # the local tier's version before the last lookup

    async def run(self) -> None:
        runtime, flight, began = self.runtime, self.flight, monotonic()
        try:
            await self._read_or_load()
        except Exception as error:
            flight.failure = LoadFailure(error, error.__traceback__)
        finally:
            runtime.leases.forget(flight)
            if flight.lease and self.deadline is not None:
                name, waiters = self.request.spec.name, flight.followers + (not flight.loaded)
                runtime.stats.record_waiters(name, flight.lease, waiters, monotonic() - began)
            flight.complete()

    async def force(self) -> None:
        """Load now, in place of any load that is under way, and tell every process."""
        runtime = self.runtime
        try:
            if not runtime.polling:
                await self.io.call_store(runtime.start_polling)
            found = await self.io.call_store(entries.lookup, runtime.store, self.address)
            await self._load(
                await self.io.call_store(self._acquire_lease, found, True), broadcast=True
            )
        finally:
            self.flight.complete()

    async def _read_or_load(self) -> None:
        runtime, flight = self.runtime, self.flight
        if not runtime.polling:
            await self.io.call_store(runtime.start_polling)
        while True:
            found = await self._lookup()
            if flight.entry:
                return
            backoff = runtime.flights.backoff(self.address)
            if backoff and backoff.failure and monotonic() < backoff.until:
                flight.failure = backoff.failure
                return
            if found is None:
                await self._load(None)
                return
            wake = runtime.leases.expect(flight)
            try:
                lease = await self.io.call_store(self._acquire_lease, found, False)
            except StoreUnavailable as error:
                log.debug("Loading without a lease: %s", error)
                await self._load(None)
                return
            if flight.holds_lease:
                await self._load(lease)
                return
            if lease is None:
                continue
            if self.deadline is None:
                runtime.flights.record_busy(self.address)
                return
            runtime.leases.watch()
            await self.io.wait(wake, self.deadline)
            if not wake.fired or runtime.closed:
                return

    async def _lookup(self) -> LookupResult | None:
        """Use the stored value if it can be served. Returns None if the store is down."""
        runtime, flight, address = self.runtime, self.flight, self.address
        spec = self.request.spec
        self.version, flight.outdated = runtime.tier.version, False
        found, entry = (
            (None, None) if runtime.down else await self.io.call_store(runtime.lookup, address)
        )
        if found is None:
            last = runtime.tier.get(address.name)
            flight.last = last if last and address.accepts(last.call_hash, last.names) else None
            return None
        flight.last = entry
        if (
            entry
            and entry.id != self.replacing
            and is_servable(runtime, self.request, entry, entry.as_of)
        ):
            try:
                value = await self.io.decode(spec.codec, entry.data, spec.what)
            except UNDECODABLE:
                flight.last = None
            else:
                self._set_result(entry, value)
                if entry.fresh_until > entry.as_of:
                    runtime.flights.record_success(address)
                self._keep_locally(entry)
        return found

    def _acquire_lease(self, found: LookupResult, force: bool) -> LoadLease | None:
        """This is one call, so that the lease is released even if the caller is cancelled."""
        runtime, flight, token = self.runtime, self.flight, new_id()
        lifetime, now = self.policy.ttl + self.policy.grace, monotonic() + runtime.offset
        if new := len(set(self.address.tags) - found.tag_versions.keys()):
            # A refusal is ignored. Tag versions are tiny, and the load can't be shared without
            # them.
            runtime.quota.reserve(new * (OVERHEAD + 100))
        lease = entries.acquire_lease(
            runtime.store, self.address, found, token, lifetime, now, force
        )
        if lease:
            flight.lease, flight.holds_lease = lease.token, lease.token == token
        if flight.holds_lease:
            runtime.leases.hold(flight, token)
        return lease

    async def _load(self, lease: LoadLease | None, broadcast: bool = False) -> None:
        runtime, flight, spec = self.runtime, self.flight, self.request.spec
        runtime.leases.forget(flight)
        flight.lease = flight.lease or new_id()
        value, data = await self._run_loader()
        load_time, ttl = monotonic() - flight.began, self.policy.jittered_ttl()
        if isinstance(data, bytes):
            try:  # the leader gets what a hit would give
                value = await self.io.decode(spec.codec, data, spec.what)
            except Exception as error:
                data = error
        if isinstance(data, Exception):
            await self._return_unstored(value, data, lease, broadcast)
            return
        address, loaded = self.address, monotonic()
        entry = LocalEntry(
            flight.lease, address.names, address.call_hash, data, 0.0, load_time, flight.began
        )
        stored, keep_until = False, math.inf
        try:
            if lease:
                new_entry = make_entry(runtime, spec.name, data, ttl, self.policy.grace, load_time)
                stored = await self.io.call_store(self._store, entry, lease, new_entry, broadcast)
        except StoreUnavailable as error:
            if broadcast:
                raise
            log.debug("A loaded value was not stored: %s", error)
            # The store has not confirmed the value. Only polling can show that it is still valid.
            keep_until = runtime.tier.trusted_until
            flight.outdated |= monotonic() >= keep_until
        entry.fresh_until = loaded + ttl
        if not stored and not flight.outdated:
            self.counts.unstored += 1
            entry.local_only = True
            entry.fresh_until = min(monotonic() + min(ttl, _LOCAL_ONLY_TTL), keep_until)
        self._set_result(entry, value)
        if not flight.outdated or stored:
            self._keep_locally(entry)

    async def _return_unstored(
        self, value: Any, problem: Exception, lease: LoadLease | None, broadcast: bool
    ) -> None:
        """Give the waiting callers a value that cannot be encoded, and delete the older entry."""
        flight, spec, address = self.flight, self.request.spec, self.address
        self.counts.unstored += 1
        warn_once(("unstored", spec.name), f"A value of {spec.name} is not cached: {problem}")
        entry = LocalEntry(
            flight.lease, address.names, address.call_hash, b"", 0.0, 0.0, flight.began
        )
        entry.local_only, entry.value = True, value
        if not _is_for_one_caller(value):
            entry.codec, entry.has_value, entry.immutable = spec.codec, True, True
        try:
            if lease:
                await self.io.call_store(self._store, entry, lease, None, broadcast)
        except StoreUnavailable as error:
            if broadcast:
                raise
            log.debug("A lease was not released: %s", error)
        self.runtime.tier.drop([address.name])
        flight.value, flight.entry = value, entry

    async def _run_loader(self) -> tuple[Any, bytes | Exception]:
        """Return the value, and its bytes or the reason why it has none."""
        runtime, flight, spec = self.runtime, self.flight, self.request.spec
        flight.loaded, flight.began = True, monotonic()
        outer = loading.set((*loading.get(), flight))
        try:
            context = self._context_without_carried() if self.policy.shared else None
            value = await self.io.load(self.request.loader, context)
            data = await encode_loaded(spec, value, self.io, context)
        except Exception as error:
            self.counts.errors += 1
            runtime.flights.record_failure(flight, LoadFailure(error, error.__traceback__))
            raise
        finally:
            self.counts.loads += 1
            self.counts.load_time += monotonic() - flight.began
            if flight in loading.get():  # false while an abandoned coroutine is garbage-collected
                loading.reset(outer)
        runtime.flights.record_success(self.address)
        return value, data

    def _context_without_carried(self) -> Context | None:
        """The caller's context without its carried values."""
        carried = {it.variable for it in self.runtime.core.carried.variables.values()}
        if not carried:
            return None
        context = Context()
        for variable, value in copy_context().items():
            if variable not in carried:
                context.run(variable.set, value)
        return context

    def _store(
        self, entry: LocalEntry, lease: LoadLease, new_entry: NewEntry | None, broadcast: bool
    ) -> bool:
        """Release the lease, and store the value unless it was invalidated meanwhile."""
        runtime, address = self.runtime, self.address
        if new_entry and not runtime.quota.reserve(
            len(new_entry.body) + entry_overhead(address.tags)
        ):
            new_entry = None
        ring = [invalidation.random_ring()] if broadcast else []
        checked = monotonic()
        # If a tag is invalidated after this check, its new version still makes the entry invalid.
        current = entries.tags_unchanged(runtime.store, lease.tag_versions)

        def decide(tx: Transaction) -> LoadLease | None:
            released = entries.release(tx, address.lease, lease.token)
            if released and current:
                entries.write(tx, address, lease, new_entry)
            if broadcast:
                invalidation.broadcast(tx, ring[0], [address.name], durable=False)
            return released

        released = runtime.store.transact(decide, records=[address.lease, *ring])
        runtime.leases.ended(self.flight, released)
        if broadcast:
            runtime.invalidated(address.name)
        if released is None or not current:
            self.flight.outdated = True
            return False
        entry.as_of = checked
        return new_entry is not None

    def _set_result(self, entry: LocalEntry, value: Any) -> None:
        spec = self.request.spec
        if not self.policy.strict:
            entry.keep_decoded(value, spec.codec, self.runtime.core.codec, self.policy.copy)
        self.flight.value, self.flight.entry = value, entry

    def _keep_locally(self, entry: LocalEntry) -> None:
        if not self.policy.strict:
            self.runtime.tier.put(entry, self.version)


async def encode_loaded(
    spec: CacheSpec, value: Any, io: IOBackend, context: Context | None = None
) -> bytes | Exception:
    """Run the value's lazy queries and encode it. Only an error from such a query is raised."""
    while True:
        try:
            return spec.codec.encode(value, spec.what)
        except NotLoaded as lazy:
            queries = lazy.queries
        except Exception as error:
            return error
        for query in queries:
            await io.load(query.run if io is SYNC_IO else query.arun, context)


def _is_for_one_caller(value: Any) -> bool:
    """An iterator is used up. Middleware adds its caller's cookies to an HTTP response."""
    return isinstance(value, Iterator | AsyncIterator) or hasattr(type(value), "set_cookie")


def is_servable(
    runtime: CacheRuntime, request: CacheRequest, entry: LocalEntry, now: float
) -> bool:
    """Whether a value is young enough to be served without waiting for a load."""
    if now < entry.fresh_until:
        return True
    policy = request.spec.policy
    backoff = runtime.flights.backoff(request.address)
    # Once the loader is known to fail, nobody should wait for it to fail again.
    failing = policy.stale_if_error if backoff and backoff.failures else 0.0
    return now < entry.fresh_until + max(failing, 0.0 if entry.local_only else policy.stale)


def entry_overhead(tag_versions: tuple[str, ...]) -> int:
    """The bytes that an entry counts for, in addition to its value."""
    return OVERHEAD + 130 + 75 * len(tag_versions)


def make_entry(
    runtime: CacheRuntime, name: str, data: bytes, ttl: float, grace: float, load_time: float
) -> NewEntry | None:
    if len(data) <= MAX_VALUE_BYTES:
        return NewEntry(runtime.core.cipher.seal(data), ttl, grace, load_time)
    warn_once(
        ("size", name),
        f"A value of {name} is not cached: "
        f"its {len(data) / 2**20:.1f} MiB are over the limit of {MAX_VALUE_BYTES >> 20} MiB",
    )
    return None

"""What a flight does: look in the store, and else load under the lease or wait for its holder."""

import logging
import sys
from contextvars import Context, copy_context
from time import monotonic
from typing import Any

from tarry._cache import entries, feed
from tarry._cache.entries import Draft, Lease, Sight
from tarry._cache.flights import Failure, Flight, loading
from tarry._cache.local import Held
from tarry._cache.manners import Manner
from tarry._cache.policy import MAX_VALUE_BYTES
from tarry._cache.request import UNDECODABLE, Request
from tarry._cache.room import OVERHEAD
from tarry._cache.site import Site
from tarry._cache.stats import Counts
from tarry._core.checks import printable
from tarry._core.ids import new_id
from tarry._errors import StoreUnavailable
from tarry._stores.contract import Transaction

log = logging.getLogger("tarry")

_PROVISIONAL = 1.0  # how long a value that is not in the store is served
_warned: set[str] = set()


class Trip:
    """`replacing` is the id of an entry that will not do, because it is due or does not decode.

    `deadline` ends the wait for another process's load. A refresh has none, and does not wait.
    """

    def __init__(
        self, site: Site, request: Request, manner: Manner, counts: Counts, flight: Flight,
        replacing: str | None = None, deadline: float | None = None,
    ) -> None:  # fmt: skip
        self.site, self.request, self.manner, self.counts = site, request, manner, counts
        self.flight, self.replacing, self.deadline = flight, replacing, deadline
        self.address, self.policy = request.address, request.source.policy
        self.version = 0  # of the tier, before the store was last asked

    async def run(self) -> None:
        site, flight, began = self.site, self.flight, monotonic()
        try:
            await self._travel()
        except Exception as error:
            flight.failure = Failure(error, error.__traceback__)
        finally:
            site.leases.forget(flight)
            if flight.lease and self.deadline is not None:
                name, waiters = self.request.source.name, flight.followers + (not flight.loaded)
                site.stats.pile(name, flight.lease, waiters, monotonic() - began)
            flight.land()

    async def force(self) -> None:
        """Load now, in place of any load that is under way, and tell every process."""
        site = self.site
        try:
            if not site.awake:
                await self.manner.io(site.wake)
            sight = await self.manner.io(entries.look, site.store, self.address)
            await self._load(await self.manner.io(self._claim, sight, True), announce=True)
        finally:
            self.flight.land()

    async def _travel(self) -> None:
        site, flight = self.site, self.flight
        if not site.awake:
            await self.manner.io(site.wake)
        while True:
            sight = await self._look()
            if flight.held:
                return
            pause = site.flights.pause(self.address)
            if pause and pause.failure and monotonic() < pause.until:
                flight.failure = pause.failure
                return
            if sight is None:
                await self._load(None)
                return
            wake = site.leases.expect(flight)
            try:
                lease = await self.manner.io(self._claim, sight, False)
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
                site.flights.note_busy(self.address)
                return
            site.leases.watch()
            await self.manner.wait(wake, self.deadline)
            if not wake.fired or site.closed:
                return

    async def _look(self) -> Sight | None:
        """Land with the stored value if it will do. Returns None if the store is down."""
        site, flight, address = self.site, self.flight, self.address
        self.version, flight.outdated = site.tier.version, False
        sight, held = (None, None) if site.down else await self.manner.io(site.look, address)
        if sight is None:
            last = site.tier.get(address.name)
            flight.last = last if last and address.accepts(last.call, last.names) else None
            return None
        flight.last = held
        if held and held.id != self.replacing and servable(site, self.request, held, held.as_of):
            try:
                await self._deliver(held)
            except UNDECODABLE:
                flight.last = None
            else:
                if held.fresh_until > held.as_of:
                    site.flights.note_success(address)
                self._keep(held)
        return sight

    def _claim(self, sight: Sight, force: bool) -> Lease | None:
        """Whole in one call, so that a lease won by a caller who was cancelled is released."""
        site, flight, token = self.site, self.flight, new_id()
        life, now = self.policy.ttl + self.policy.grace, monotonic() + site.offset
        if new := len(set(self.address.stamps) - sight.stamps.keys()):
            # Stamps are tiny, and without them the load could not be shared.
            site.room.reserve(new * (OVERHEAD + 100))
        lease = entries.claim(site.store, self.address, sight, token, life, now, force)
        if lease:
            flight.lease, flight.holds_lease = lease.token, lease.token == token
        if flight.holds_lease:
            site.leases.hold(flight, token)
        return lease

    async def _load(self, lease: Lease | None, announce: bool = False) -> None:
        site, flight, source = self.site, self.flight, self.request.source
        site.leases.forget(flight)
        flight.lease = flight.lease or new_id()
        data = await self._run_loader()
        took, ttl = monotonic() - flight.began, self.policy.jittered()
        address, loaded = self.address, monotonic()
        held = Held(flight.lease, address.names, address.call, data, 0.0, took, flight.began)
        stored = False
        try:
            if lease:
                draft = drafted(site, source.name, data, ttl, self.policy.grace, took)
                stored = await self.manner.io(self._store, held, lease, draft, announce)
        except StoreUnavailable as error:
            if announce:
                raise
            log.debug("A loaded value was not stored: %s", error)
        held.fresh_until = loaded + ttl
        if not stored and not flight.outdated:
            self.counts.unstored += 1
            held.provisional, held.fresh_until = True, monotonic() + min(ttl, _PROVISIONAL)
        await self._deliver(held)
        if not flight.outdated or stored:
            self._keep(held)

    async def _run_loader(self) -> bytes:
        site, flight, source = self.site, self.flight, self.request.source
        flight.loaded, flight.began = True, monotonic()
        outer = loading.set((*loading.get(), flight))
        try:
            context = self._anonymous() if self.policy.shared else None
            value = await self.manner.load(self.request.loader, context)
            data = source.codec.encode(value, source.what, sys.maxsize)
        except Exception as error:
            self.counts.errors += 1
            site.flights.note_failure(flight, Failure(error, error.__traceback__))
            raise
        finally:
            self.counts.loads += 1
            self.counts.load_time += monotonic() - flight.began
            if flight in loading.get():  # not so in an abandoned coroutine that is being collected
                loading.reset(outer)
        site.flights.note_success(self.address)
        return data

    def _anonymous(self) -> Context | None:
        """The caller's context without its carried values."""
        carried = {it.variable for it in self.site.core.carried.variables.values()}
        if not carried:
            return None
        context = Context()
        for variable, value in copy_context().items():
            if variable not in carried:
                context.run(variable.set, value)
        return context

    def _store(self, held: Held, lease: Lease, draft: Draft | None, announce: bool) -> bool:
        """Give up the lease, and store the value unless it was invalidated meanwhile."""
        site, address = self.site, self.address
        if draft and not site.room.reserve(len(draft.sealed) + weight(address.stamps)):
            draft = None
        ring = [feed.any_ring()] if announce else []
        checked = monotonic()
        # A tag invalidated after this check still voids the entry, by its stamp.
        current = entries.unchanged(site.store, lease.stamps)

        def decide(tx: Transaction) -> Lease | None:
            released = entries.release(tx, address.lease, lease.token)
            if released and current:
                entries.write(tx, address, lease, draft)
            if announce:
                feed.announce(tx, ring[0], [address.name], vital=False)
            return released

        released = site.store.transact(decide, records=[address.lease, *ring])
        site.leases.ended(self.flight, released)
        if announce:
            site.invalidated(address.name)
        if released is None or not current:
            self.flight.outdated = True
            return False
        held.as_of = checked
        return draft is not None

    async def _deliver(self, held: Held) -> None:
        source = self.request.source
        value: Any = await self.manner.decode(source.codec, held.data, source.what)
        if not self.policy.strict:
            held.decoded_as(value, source.codec, self.site.core.codec, self.policy.copy)
        self.flight.value, self.flight.held = value, held

    def _keep(self, held: Held) -> None:
        if not self.policy.strict:
            self.site.tier.keep(held, self.version)


def servable(site: Site, request: Request, held: Held, now: float) -> bool:
    """Whether a value is young enough to be served without waiting for a load."""
    if now < held.fresh_until:
        return True
    policy = request.source.policy
    pause = site.flights.pause(request.address)
    # Once the loader is known to fail, nobody should wait for it to fail again.
    failing = policy.stale_if_error if pause and pause.failures else 0.0
    return now < held.fresh_until + max(failing, 0.0 if held.provisional else policy.stale)


def weight(stamps: tuple[str, ...]) -> int:
    """What an entry counts for beyond its value."""
    return OVERHEAD + 130 + 75 * len(stamps)


def drafted(
    site: Site, name: str, data: bytes, ttl: float, grace: float, took: float
) -> Draft | None:
    if len(data) <= MAX_VALUE_BYTES:
        return Draft(site.core.cipher.seal(data), ttl, grace, took)
    if name not in _warned:
        _warned.add(name)
        log.warning(
            "A value of %s is not cached: its %.1f MiB are over the limit of %d MiB",
            printable(name), len(data) / 2**20, MAX_VALUE_BYTES >> 20,
        )  # fmt: skip
    return None

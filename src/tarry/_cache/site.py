"""One process's share of the cache on one store: its tier, flights, counts and threads."""

import logging
import math
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic

from tarry._cache import entries, feed
from tarry._cache.address import Address
from tarry._cache.entries import Sight
from tarry._cache.flights import Flights
from tarry._cache.leases import ENDED, Leases
from tarry._cache.local import Held, Tier
from tarry._cache.room import Room, purge
from tarry._cache.stats import Stats
from tarry._cache.ticker import Ticker
from tarry._core.core import Core
from tarry._errors import DecryptionFailed, StoreUnavailable, TarryError
from tarry._stores import open_store
from tarry._stores.contract import JOBS_CHANNEL, Store

log = logging.getLogger("tarry")

INVALIDATED = "cache-invalidated"  # the channel for the name of a key or tag

_PATIENCE = 2.0  # with a silent store, when a caller could load the value instead
_POLL_EVERY = 0.3
_TRUSTED_FOR = 0.95  # from the start of a poll of the feed
_IDLE_AFTER = 60.0
_CHORES_EVERY = 2.0
_PURGE_EVERY = 30.0
_CLOCK_EVERY = 5.0
_CLOCK_JUMP = 0.05


class Site:
    def __init__(self, core: Core, store: Store, url: str, capacity: int, local: int) -> None:
        self.core, self.stand_in = core, core.stand_in
        self.patient = self.store = store
        if store.shared and self.stand_in is None and core.timeout > _PATIENCE:
            self.store = open_store(
                url, namespace=core.namespace, timeout=_PATIENCE, migrate=core.migrate
            )
        self.tier = Tier(local, self.stand_in)
        self.flights = Flights()
        self.leases = Leases(self.store)
        self.room = Room(self.store, capacity)
        self.stats = Stats(self.store, core.store)
        self.down = False  # callers leave the store alone until the feed reaches it again
        self.awake = False  # the feed is being followed
        self.closed = False
        self.offset = 0.0  # from the monotonic clock to the store's; if anything, too large
        self._least_offset = math.inf
        self._reader = feed.Reader(self.store)
        self._lock = threading.Lock()
        self._follower = Ticker("feed", _POLL_EVERY, self._follow)
        self._chores = Ticker("chores", _CHORES_EVERY, self._do_chores)
        self._listening: list[Callable[[], None]] = []
        self._calls, self._active = 0, 0.0
        self._clocked = self._purged = -math.inf

    def wake(self) -> None:
        """Catch up with the feed and the store's clock, and keep up from now on."""
        with self._lock:
            if self.awake:
                return
            self._poll()
            self._active, self.awake = monotonic(), True
            if not self._listening and not self.closed:
                self._listening += [
                    self.store.listen(ENDED, self.leases.hear),
                    self.store.listen(INVALIDATED, self._hear),
                ]
                if not self.store.shared:  # a test that moves its clock says so here
                    self._listening.append(self.store.listen(JOBS_CHANNEL, self._read_clock))
        self._follower.start()
        self._chores.start()

    def look(self, address: Address) -> tuple[Sight | None, Held | None]:
        """What the store has, with the value if it is valid. Neither if the store is down."""
        as_of = monotonic()
        try:
            sight = entries.look(self.store, address)
        except StoreUnavailable as error:
            self.lost(error)
            return None, None
        if (head := sight.head) is None:
            return sight, None
        try:
            data = self.core.cipher.open(sight.sealed)
        except DecryptionFailed:
            return sight, None
        names, fresh_until = (address.name, *head.stamps), head.fresh_until - self.offset
        return sight, Held(head.id, names, head.call, data, fresh_until, head.took, as_of)

    def drop(self, names: Collection[str] | None) -> None:
        # Flights first: a caller who no longer finds the value must not join an older flight.
        self.flights.drop(names or ())
        self.tier.drop(names)

    def invalidated(self, name: str) -> None:
        """Called after the store has changed."""
        self.drop([name])
        if self.store.shared:
            self.store.publish(INVALIDATED, name)

    def lost(self, error: StoreUnavailable) -> None:
        if not self.down:
            self.down = True
            log.warning("The cache is loading values in each process for now: %s", error)

    def close(self) -> None:
        self.closed = True
        for stop in self._listening:
            stop()
        self._follower.stop()
        self._chores.stop()
        self.tier.trusted_until = -math.inf
        self.leases.close()
        self.room.close()
        self.drop(None)
        if not self.down:
            with suppress(TarryError):
                self.stats.flush()
        if self.store is not self.patient:
            self.store.close()

    def _hear(self, name: str) -> None:
        if name:
            self.drop([name])

    def _poll(self) -> None:
        began = monotonic()
        try:
            names = self._reader.news()
            if names is None or names:
                self.drop(names)
            if began > self._clocked + _CLOCK_EVERY or self.down:
                self._read_clock()
        except StoreUnavailable as error:
            self.lost(error)
            return
        self.tier.synced, self.tier.trusted_until = began, began + _TRUSTED_FOR
        if self.down:
            self.down = False
            log.info("The cache has reached %s again", self.store.description)
        if self._reader.notes:
            self._chores.hurry()

    def _read_clock(self, _hint: str = "") -> None:
        """Each reading bounds the offset from both sides. Keep the tightest bounds that agree."""
        before = monotonic()
        now = self.store.now()
        least, most = now - monotonic(), now - before
        gap = max(least - self.offset, self._least_offset - most)
        if gap <= 0:
            least, most = max(least, self._least_offset), min(most, self.offset)
        self._least_offset, self.offset, self._clocked = least, most, before
        if gap > _CLOCK_JUMP:
            self.flights.forgive()
            self.drop(None)

    def _follow(self) -> bool:
        with self._lock:
            if (calls := self.stats.calls()) != self._calls or self.flights:
                self._calls, self._active = calls, monotonic()
            if monotonic() > self._active + _IDLE_AFTER or self.stand_in is not self.core.stand_in:
                self.awake, self.tier.trusted_until = False, -math.inf
                return False
            self.flights.tidy()
            self._poll()
        return True

    def _do_chores(self) -> bool:
        """Writes, which may be slow, and so are kept off the feed's thread."""
        if self.awake and not self.down:
            self._reader.move_notes()
            self.stats.flush()
            if self.room.wrote and monotonic() > self._purged + _PURGE_EVERY:
                self._purged = monotonic()
                if purge(self.store):
                    self._purged = -math.inf
        return self.awake

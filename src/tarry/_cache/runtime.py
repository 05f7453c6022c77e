"""The cache's state in one process: its local tier, running loads, counters and threads."""

import logging
import math
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import Any, cast

from tarry._cache import entries, invalidation
from tarry._cache.address import CacheAddress
from tarry._cache.background import OnDemandThread
from tarry._cache.entries import LookupResult
from tarry._cache.leases import LEASE_ENDED, LoadLeases
from tarry._cache.local_tier import LocalEntry, LocalTier
from tarry._cache.quota import SizeQuota, purge
from tarry._cache.single_flight import SingleFlightGroup
from tarry._cache.stats import StatsCollector
from tarry._core.clock_steps import stepped_back_by
from tarry._core.core import Core
from tarry._errors import DecryptionFailed, StoreUnavailable, TarryError
from tarry._stores.contract import JOBS_CHANNEL, Store
from tarry._stores.partial_outage import PartDown, skipping
from tarry._stores.timeouts import with_timeout

log = logging.getLogger("tarry")

INVALIDATED = "cache-invalidated"  # the channel for the name of a key or tag

STORE_TIMEOUT = 2.0  # shorter than the app's, because a caller can load the value instead
_POLL_EVERY = 0.3
_TRUSTED_FOR = 0.95  # how long the local tier is used after a poll began
_IDLE_AFTER = 60.0
_MAINTAIN_EVERY = 2.0
_PURGE_EVERY = 30.0
_CLOCK_EVERY = 5.0
_CLOCK_JUMP = 0.05


class _ShortTimeoutStore:
    """A store's methods with a shorter timeout. It uses the store's own connections.

    It does not wait for a part of the store that is known to be down.
    """

    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._store, name)
        return with_timeout(self._timeout, skipping(found)) if callable(found) else found


class CacheRuntime:
    def __init__(self, core: Core, store: Store, capacity: int, local: int) -> None:
        self.core, self.test_store = core, core.test_store
        self.full_timeout_store = self.store = store
        self.timeout = min(store.timeout, STORE_TIMEOUT)
        if store.shared:
            self.store = cast(Store, _ShortTimeoutStore(store, self.timeout))
        self.tier = LocalTier(local, self.test_store)
        self.flights = SingleFlightGroup()
        self.leases = LoadLeases(self.store)
        self.quota = SizeQuota(self.store, capacity)
        self.stats = StatsCollector(self.store, core.store)
        self.down = False  # callers skip the store until a poll reaches it again
        self.polling = False  # invalidations are being polled
        self.closed = False
        self.offset = 0.0  # the store's clock minus the monotonic clock; never too small
        self._min_offset = math.inf
        self._reader = invalidation.InvalidationReader(self.store)
        self._lock = threading.Lock()
        self._poller = OnDemandThread("poll", _POLL_EVERY, self._poll_until_idle)
        self._maintenance = OnDemandThread("maintenance", _MAINTAIN_EVERY, self._maintain)
        self._stop_listening: list[Callable[[], None]] = []
        self._calls, self._active_at = 0, 0.0
        self._clock_read_at = self._purged_at = -math.inf

    def start_polling(self) -> None:
        """Read the invalidations and the store's clock now, and then regularly."""
        with self._lock:
            if self.polling:
                return
            self._poll()
            self._active_at, self.polling = monotonic(), True
            if not self._stop_listening and not self.closed:
                self._stop_listening += [
                    self.store.listen(LEASE_ENDED, self.leases.on_notification),
                    self.store.listen(INVALIDATED, self._on_invalidation),
                ]
                if not self.store.shared:  # a test notifies this channel when it moves its clock
                    self._stop_listening.append(self.store.listen(JOBS_CHANNEL, self._read_clock))
        self._poller.start()
        self._maintenance.start()

    def lookup(self, address: CacheAddress) -> tuple[LookupResult | None, LocalEntry | None]:
        """What the store has, and the value if it is valid. (None, None) if the store is down."""
        as_of = monotonic()
        try:
            found = entries.lookup(self.store, address)
            header = found.header
            if header and self._is_in_the_future(header.written_at):
                header = None  # the clock has stepped back, so the entry's age is unknown
        except PartDown:  # other values can still be read
            return None, None
        except StoreUnavailable as error:
            self.mark_down(error)
            return None, None
        if header is None:
            return found, None
        try:
            data = self.core.cipher.open(found.body)
        except DecryptionFailed:
            return found, None
        names, fresh_until = (address.name, *header.tag_versions), header.fresh_until - self.offset
        return found, LocalEntry(
            header.id, names, header.call_hash, data, fresh_until, header.load_time, as_of
        )

    def _is_in_the_future(self, moment: float) -> bool:
        if not stepped_back_by(moment, monotonic() + self.offset):
            return False
        self._read_clock()  # the clock may have stepped forward since it was last read
        return bool(stepped_back_by(moment, monotonic() + self.offset))

    def drop(self, names: Collection[str] | None) -> None:
        # Loads are dropped first. A caller who no longer finds the value must not join an older
        # load.
        self.flights.drop(names or ())
        self.tier.drop(names)

    def invalidated(self, name: str) -> None:
        """Called after the store has changed."""
        self.drop([name])
        if self.store.shared:
            self.store.publish(INVALIDATED, name)

    def mark_down(self, error: StoreUnavailable) -> None:
        if not self.down:
            self.down = True
            log.warning(
                "Until its store is back, the cache is loading values in each process: %s", error
            )

    def close(self) -> None:
        self.closed = True
        for stop in self._stop_listening:
            stop()
        self._poller.stop()
        self._maintenance.stop()
        self.tier.trusted_until = -math.inf
        self.leases.close()
        self.quota.close()
        self.drop(None)
        if not self.down:
            with suppress(TarryError):
                self.stats.flush()

    def _on_invalidation(self, name: str) -> None:
        if name:
            self.drop([name])

    def _poll(self) -> None:
        began = monotonic()
        try:
            is_whole = self._read_invalidations()
            if began > self._clock_read_at + _CLOCK_EVERY or self.down:
                self._read_clock()
        except StoreUnavailable as error:
            self.mark_down(error)
            return
        if is_whole:
            self.tier.polled_at, self.tier.trusted_until = began, began + _TRUSTED_FOR
        if self.down:
            self.down = False
            log.info("The cache has reached %s again", self.store.description)
        if self._reader.markers:
            self._maintenance.run_now()

    def _read_invalidations(self) -> bool:
        """Return False if a part of the store is down. The local tier is then not trusted."""
        try:
            names = self._reader.poll()
        except PartDown:
            return False
        if names is None or names:
            self.drop(names)
        return True

    def _read_clock(self, _message: str = "") -> None:
        """Update `offset`.

        Each reading gives a lower and an upper bound. The tightest bounds are kept. A reading
        outside them means that the clock has stepped.
        """
        before = monotonic()
        now = self.store.now()
        lowest, highest = now - monotonic(), now - before
        gap = max(lowest - self.offset, self._min_offset - highest)
        if gap <= 0:
            lowest, highest = max(lowest, self._min_offset), min(highest, self.offset)
        self._min_offset, self.offset, self._clock_read_at = lowest, highest, before
        if gap > _CLOCK_JUMP:
            self.flights.clear_backoffs()
            self.drop(None)
            self.leases.wake_all()  # each waiter then corrects the lease that it waits for

    def _poll_until_idle(self) -> bool:
        with self._lock:
            if (calls := self.stats.calls()) != self._calls or self.flights:
                self._calls, self._active_at = calls, monotonic()
            if (
                monotonic() > self._active_at + _IDLE_AFTER
                or self.test_store is not self.core.test_store
            ):
                self.polling, self.tier.trusted_until = False, -math.inf
                return False
            self.flights.clean_up()
            self._poll()
        return True

    def _maintain(self) -> bool:
        """Do the periodic writes. They may be slow, so they don't run on the polling thread."""
        if self.polling and not self.down:
            self._reader.move_markers()
            self.stats.flush()
            if self.quota.wrote and monotonic() > self._purged_at + _PURGE_EVERY:
                self._purged_at = monotonic()
                if purge(self.store):
                    self._purged_at = -math.inf
        return self.polling

"""One app's cache: which store it is on, and the changes that involve no loader."""

import atexit
import math
import sys
import threading
import weakref
from contextlib import suppress
from time import monotonic

from tarry._cache import entries, feed, room
from tarry._cache.address import STAMPS, Address, tag_name
from tarry._cache.fetch import MISSING, Fetch
from tarry._cache.manners import Awaiting, Manner
from tarry._cache.report import CacheStats, report
from tarry._cache.request import Request, Source
from tarry._cache.site import Site
from tarry._cache.trip import drafted, weight
from tarry._core import checks
from tarry._core.core import Core, anchored
from tarry._core.ids import new_id
from tarry._errors import ConfigError, StoreUnavailable
from tarry._forking import reset_after_fork, reset_if_patched
from tarry._stores import check_address
from tarry._stores.contract import Decide, Store, Transaction

_everyone: "weakref.WeakSet[Service]" = weakref.WeakSet()


class Service:
    def __init__(self, core: Core, url: str | None, capacity: int, local: int) -> None:
        self.core = core
        self.url = (url or "").strip() or None
        if self.url:
            check_address(self.url, core.namespace)
            self.url = anchored(self.url) if self.url.lower().startswith("sqlite") else self.url
        self._capacity = checks.whole(capacity, "max_cache_size", 64 << 10)
        self._local = checks.whole(local, "max_local_cache_size", 0)
        self.awaiting = Awaiting()
        self._own: Store | None = None
        self._site: Site | None = None
        self.after_fork()
        reset_after_fork(self)
        _everyone.add(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._site:  # nothing follows the feed for the inherited tier
            self._site.tier.trusted_until = -math.inf
        self._site = None

    @property
    def store(self) -> Store:
        reset_if_patched()
        if self.url in (None, self.core.url) or self.core.stand_in:
            return self.core.store
        with self._lock:
            self._own = self._own or self.core.open(self.url or "")
            return self._own

    def site(self) -> Site:
        reset_if_patched()
        site = self._site
        if site is None or site.stand_in is not self.core.stand_in:
            with self._lock:
                site = self._site
                if site is None or site.stand_in is not self.core.stand_in:
                    self._retire()
                    url = self.url or self.core.url
                    site = Site(self.core, self.store, url, self._capacity, self._local)
                    self._site = site
        return site

    async def fetch(self, request: Request, manner: Manner) -> Fetch:
        while True:
            fetch = Fetch(self.site(), request, manner)
            fetch.value = await fetch.get_or_load()
            if fetch.value is not MISSING:  # else the app was closed meanwhile
                return fetch

    def put(self, source: Source, address: Address, value: object) -> None:
        site, policy, ring = self.site(), source.policy, feed.any_ring()
        data = source.codec.encode(value, source.what, sys.maxsize)
        draft = drafted(site, source.name, data, policy.jittered(), policy.grace, 0.0)
        site.stats.counts(source.name, source.folder, policy)

        def decide(tx: Transaction) -> None:
            assert draft
            entries.overwrite(tx, address, draft)
            feed.announce(tx, ring, [address.name], vital=False)

        size = weight(address.stamps) + (room.OVERHEAD + 100) * len(address.stamps)
        began = monotonic()
        try:
            if draft and site.room.reserve(len(draft.sealed) + size):
                stamps = [STAMPS + name for name in address.stamps]
                site.store.transact(decide, records=[address.lease, ring, *stamps])
                site.invalidated(address.name)
                return
        except StoreUnavailable:
            if monotonic() - began > site.store.timeout / 2:  # silent, where a full store refuses
                site.invalidated(address.name)
                raise
        self.invalidate(address)  # the old value must not outlive a new one that found no room

    def invalidate(self, address: Address) -> None:
        self._invalidate(address.name, [address.lease, STAMPS + address.name], [address.entry])

    def invalidate_tag(self, tag: str) -> None:
        name = tag_name(tag)
        self._invalidate(name, [STAMPS + name], [])

    def _invalidate(self, name: str, locked: list[str], others: list[str]) -> None:
        site, ring = self.site(), feed.any_ring()

        def decide(tx: Transaction) -> None:
            for key in (*locked, *others):
                tx.delete(key)
            feed.announce(tx, ring, [name], vital=True)

        try:
            site.patient.transact(decide, records=[*locked, ring])
        finally:
            site.invalidated(name)

    def at_commit(self, tag: str) -> tuple[Decide[None], list[str]]:
        """The step that invalidates a tag inside a caller's transaction, and the record it locks.

        The lock makes a load that would give the tag its first stamp wait for the commit.
        """
        if self.store is not self.core.store:
            raise ConfigError(
                "connection= needs the cache to be in that database, but this app has a "
                "cache_url. Invalidate the tag after the commit"
            )
        name, note = tag_name(tag), new_id()

        def decide(tx: Transaction) -> None:
            tx.delete(STAMPS + name)
            feed.leave_note(tx, note, name)

        self.site().tier.suspect(note, name)
        return decide, [STAMPS + name]

    def report(self) -> list[CacheStats]:
        if (site := self._site) and site.stand_in is self.core.stand_in and not site.down:
            with suppress(StoreUnavailable):  # a full store can still be read
                site.stats.flush()
        return report(self.store)

    def close(self) -> None:
        with self._lock:
            self._retire()
            if self._own:
                self._own.close()

    def _retire(self) -> None:
        site, self._site = self._site, None
        if site:
            site.close()


@atexit.register
def _close_all() -> None:
    """So that a short-lived process is counted in the report, too."""
    for service in list(_everyone):
        service.close()

"""One app's cache: which store it is on, and the changes that involve no loader."""

import atexit
import math
import threading
import weakref
from contextlib import suppress
from time import monotonic

from tarry._cache import entries, invalidation, quota
from tarry._cache.address import TAG_VERSIONS, CacheAddress, tag_name
from tarry._cache.io_backend import SYNC_IO, AsyncIO, IOBackend, run_sync
from tarry._cache.load import encode_loaded, entry_overhead, make_entry
from tarry._cache.read import MISSING, CacheRead
from tarry._cache.report import CacheStats, report
from tarry._cache.request import CacheRequest, CacheSpec
from tarry._cache.runtime import CacheRuntime
from tarry._core import checks
from tarry._core.core import Core, with_absolute_path
from tarry._core.ids import new_id
from tarry._errors import ConfigError, StoreUnavailable
from tarry._forking import reset_after_fork, reset_if_patched
from tarry._stores import check_address
from tarry._stores.contract import Decide, Store, Transaction

_services: "weakref.WeakSet[CacheService]" = weakref.WeakSet()


class CacheService:
    def __init__(self, core: Core, url: str | None, capacity: int, local: int) -> None:
        self.core = core
        self.url = (url or "").strip() or None
        if self.url:
            check_address(self.url, core.namespace)
            self.url = (
                with_absolute_path(self.url) if self.url.lower().startswith("sqlite") else self.url
            )
        self._capacity = checks.whole(capacity, "max_cache_size", 64 << 10)
        self._local = checks.whole(local, "max_local_cache_size", 0)
        self.async_io = AsyncIO()
        self._separate_store: Store | None = None
        self._runtime: CacheRuntime | None = None
        self.after_fork()
        reset_after_fork(self)
        _services.add(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._runtime:  # no thread polls invalidations for the old tier
            self._runtime.tier.trusted_until = -math.inf
        self._runtime = None

    @property
    def store(self) -> Store:
        reset_if_patched()
        if self.url in (None, self.core.url) or self.core.test_store:
            return self.core.store
        with self._lock:
            self._separate_store = self._separate_store or self.core.open(self.url or "")
            return self._separate_store

    def runtime(self) -> CacheRuntime:
        reset_if_patched()
        runtime = self._runtime
        if runtime is None or runtime.test_store is not self.core.test_store:
            with self._lock:
                runtime = self._runtime
                if runtime is None or runtime.test_store is not self.core.test_store:
                    self._close_runtime()
                    runtime = CacheRuntime(self.core, self.store, self._capacity, self._local)
                    self._runtime = runtime
        return runtime

    async def get_or_load(self, request: CacheRequest, io: IOBackend) -> CacheRead:
        while True:
            read = CacheRead(self.runtime(), request, io)
            read.value = await read.get_or_load()
            if read.value is not MISSING:  # else the app was closed meanwhile
                return read

    def put(self, spec: CacheSpec, address: CacheAddress, value: object) -> None:
        runtime, policy, ring = self.runtime(), spec.policy, invalidation.random_ring()
        data = run_sync(encode_loaded(spec, value, SYNC_IO))
        if isinstance(data, Exception):
            raise data
        new_entry = make_entry(runtime, spec.name, data, policy.jittered_ttl(), policy.grace, 0.0)
        runtime.stats.counts(spec.name, spec.prefix, policy)

        def decide(tx: Transaction) -> None:
            assert new_entry
            entries.overwrite(tx, address, new_entry)
            invalidation.broadcast(tx, ring, [address.name], durable=False)

        size = entry_overhead(address.tags) + (quota.OVERHEAD + 100) * len(address.tags)
        began = monotonic()
        try:
            if new_entry and runtime.quota.reserve(len(new_entry.body) + size):
                tag_versions = [TAG_VERSIONS + name for name in address.tags]
                runtime.store.transact(decide, records=[address.lease, ring, *tag_versions])
                runtime.invalidated(address.name)
                return
        except StoreUnavailable:
            # A full store refuses at once, and can still invalidate. A silent store cannot.
            if monotonic() - began > runtime.timeout / 2:
                runtime.invalidated(address.name)
                raise
        self.invalidate(address)  # the new value was not stored, so the old one must go

    def invalidate(self, address: CacheAddress) -> None:
        self._invalidate(
            address.name, [address.lease, TAG_VERSIONS + address.name], [address.entry]
        )

    def invalidate_tag(self, tag: str) -> None:
        name = tag_name(tag)
        self._invalidate(name, [TAG_VERSIONS + name], [])

    def _invalidate(self, name: str, locked: list[str], others: list[str]) -> None:
        runtime, ring = self.runtime(), invalidation.random_ring()

        def decide(tx: Transaction) -> None:
            for key in (*locked, *others):
                tx.delete(key)
            invalidation.broadcast(tx, ring, [name], durable=True)

        try:
            runtime.full_timeout_store.transact(decide, records=[*locked, ring])
        finally:
            runtime.invalidated(name)

    def at_commit(self, tag: str) -> tuple[Decide[None], list[str]]:
        """The step that invalidates a tag inside a caller's transaction, and the record to lock.

        Because of the lock, a load that would create the tag's first version waits for the commit.
        """
        if self.store is not self.core.store:
            raise ConfigError(
                "connection= needs the cache to be in that database, but this app has a "
                "cache_url. Invalidate the tag after the commit"
            )
        name, marker = tag_name(tag), new_id()

        def decide(tx: Transaction) -> None:
            tx.delete(TAG_VERSIONS + name)
            invalidation.put_marker(tx, marker, name)

        self.runtime().tier.block_tag(marker, name)
        return decide, [TAG_VERSIONS + name]

    def report(self) -> list[CacheStats]:
        runtime = self._runtime
        if runtime and runtime.test_store is self.core.test_store and not runtime.down:
            with suppress(StoreUnavailable):  # a full store can still be read
                runtime.stats.flush()
        return report(self.store)

    def close(self) -> None:
        with self._lock:
            self._close_runtime()
            if self._separate_store:
                self._separate_store.close()

    def _close_runtime(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            runtime.close()


@atexit.register
def _close_all() -> None:
    """Store the counters at exit, so that the report includes short-lived processes."""
    for service in list(_services):
        service.close()

"""The limit on the cache's size in the store. The processes that write to the cache enforce it.

A usage record holds an upper bound of the size: what the last eviction found, plus what has been
granted since. A process requests an allowance from it before writing. When the usage is near the
limit, one process evicts entries.
"""

import logging
import math
import threading
import time
from collections import Counter
from time import monotonic

import msgspec

from tarry._cache.address import ENTRIES, TAG_VERSIONS
from tarry._cache.background import OnDemandThread
from tarry._cache.records import rewrite, try_decode
from tarry._core.clock_steps import stepped_back_by
from tarry._core.ids import new_id
from tarry._core.paging import record_pages
from tarry._errors import StoreUnavailable
from tarry._stores.contract import Record, Store, Transaction

log = logging.getLogger("tarry")

OVERHEAD = 300  # bytes that a record counts for beyond its value: key, header and indexes
_USAGE_KEY = "cache/size"
_EVICT_AT, _EVICT_TO = 0.9, 0.7
_LARGEST_VALUE = 0.25
_WAIT_FOR_SPACE = 2.0  # how long a writer waits for an eviction
_EVICTION_LEASE = 10.0
_PURGE_AT_ONCE = 2000
_NO_JOB_LIMIT = 2**31 - 1  # so that purging deletes no finished job early


class _Usage(msgspec.Struct):
    granted: int = 0  # bytes in total
    freed: int = 0  # bytes in total, as of the last eviction
    evictor: str = msgspec.field(default="", name="sweeper")
    evictor_until: float = msgspec.field(default=0.0, name="sweeper_until")

    def is_being_evicted(self, now: float) -> bool:
        renewed_at = self.evictor_until - _EVICTION_LEASE
        return now <= self.evictor_until and not stepped_back_by(renewed_at, now)


def _load_usage(tx: Transaction) -> _Usage:
    # If the record is missing, the next eviction finds the true size.
    return try_decode(tx.records.get(_USAGE_KEY), _Usage) or _Usage()


def purge(store: Store) -> bool:
    """Delete some expired records, and say whether there may be more."""
    return store.purge(_PURGE_AT_ONCE, _NO_JOB_LIMIT).more


class SizeQuota:
    def __init__(self, store: Store, capacity: int) -> None:
        self._store, self._capacity = store, capacity
        self._lock = threading.Lock()
        self._allowance = self._granted = 0
        self._failed_at = -math.inf
        self._id = new_id()
        self._evictor = OnDemandThread("evict", 0.0, self._evict)
        self._renewed_at = 0.0
        self.wrote = False

    def reserve(self, size: int) -> bool:
        """Whether `size` more bytes may be written."""
        if size > self._capacity * _LARGEST_VALUE:
            return False
        self.wrote, arrived = True, monotonic()
        while True:
            with self._lock:
                if self._allowance < size:
                    if self._failed_at > arrived:  # don't queue up behind a silent store
                        return False
                    self._request_allowance(size)
                if self._allowance >= size:
                    self._allowance -= size
                    return True
            if monotonic() > arrived + _WAIT_FOR_SPACE:
                return False
            time.sleep(0.05)

    def close(self) -> None:
        """Wait for a running eviction. Otherwise short-lived processes would never finish one."""
        while self._evictor.running:
            time.sleep(0.01)
        self._evictor.stop()

    def _request_allowance(self, size: int) -> None:
        # Allowances grow with use, so that a process that writes once wastes little.
        wanted = max(size, min(self._granted, self._capacity // 64, 1 << 20))

        def decide(tx: Transaction) -> tuple[int, bool]:
            usage = _load_usage(tx)
            used = usage.granted - usage.freed + wanted
            granted = wanted if used <= self._capacity else 0
            evicts = used > self._capacity * _EVICT_AT and not usage.is_being_evicted(tx.now)
            if evicts:
                usage.evictor, usage.evictor_until = self._id, tx.now + _EVICTION_LEASE
            if granted or evicts:
                usage.granted += granted
                rewrite(tx, _USAGE_KEY, usage)
            return granted, evicts

        try:
            granted, evicts = self._store.transact(decide, records=[_USAGE_KEY])
        except StoreUnavailable:
            self._failed_at = monotonic()
            raise
        self._allowance += granted
        self._granted += granted
        if evicts:
            self._evictor.start()

    def _evict(self) -> bool:
        try:
            granted = self._update().granted
            for _ in range(self._capacity // OVERHEAD // _PURGE_AT_ONCE + 2):
                if not purge(self._store):
                    break
                self._renew_if_due()
            budget = int(self._capacity * _EVICT_TO)
            used = self._trim(TAG_VERSIONS, budget // 2)
            used += self._trim(ENTRIES, budget - used)
            self._update(freed=granted - used)
        except StoreUnavailable as error:
            log.debug("The cache could not finish evicting entries: %s", error)
        return False

    def _update(self, freed: int | None = None) -> _Usage:
        """Renew this process's right to evict. With `freed`, end the eviction."""

        def decide(tx: Transaction) -> _Usage:
            usage = _load_usage(tx)
            if usage.evictor == self._id:
                usage.evictor_until = tx.now + _EVICTION_LEASE
                if freed is not None:
                    usage.freed, usage.evictor_until = freed, 0.0
                rewrite(tx, _USAGE_KEY, usage)
            return usage

        self._renewed_at = monotonic()
        return self._store.transact(decide, records=[_USAGE_KEY])

    def _renew_if_due(self) -> None:
        if monotonic() > self._renewed_at + _EVICTION_LEASE / 3:
            self._update()

    def _trim(self, prefix: str, budget: int) -> int:
        """Evict the records that are nearest to expiry, and return the size of the rest."""
        now = self._store.now()

        def rank(record: Record) -> int:
            return int(32 * math.log2(1 + max(0.0, (record.expires or now) - now)))

        # Two passes over a histogram, so that memory does not grow with the number of records.
        sizes = Counter[int]()
        for page in record_pages(self._store, prefix, 1000, values=False):
            self._renew_if_due()
            for record in page:
                sizes[rank(record)] += record.size + OVERHEAD
        used, to_evict = sizes.total(), Counter[int]()
        for level in sorted(sizes):
            to_evict[level] = max(0, min(sizes[level], used - budget - to_evict.total()))
        for page in record_pages(self._store, prefix, 1000, values=False) if used > budget else ():
            self._renew_if_due()
            evicted = []
            for record in page:
                if to_evict[level := rank(record)] > 0:
                    to_evict[level] -= record.size + OVERHEAD
                    used -= record.size + OVERHEAD
                    evicted.append(record.key)
            if evicted:
                self._delete(evicted)
        return used

    def _delete(self, keys: list[str]) -> None:
        def decide(tx: Transaction) -> None:
            for key in keys:
                tx.delete(key)

        self._store.transact(decide)

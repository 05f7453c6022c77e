"""The bound on the cache's size in the store, kept by the processes that write to it.

A ledger holds an upper bound: what the last sweep found, plus what has been granted since. A
process draws an allowance from it before writing. When it nears the limit, one process sweeps.
"""

import logging
import math
import threading
from collections import Counter
from time import monotonic, sleep

import msgspec

from tarry._cache.address import ENTRIES, STAMPS
from tarry._cache.entries import decoded, encode
from tarry._cache.ticker import Ticker
from tarry._core.ids import new_id
from tarry._core.paging import record_pages
from tarry._errors import StoreUnavailable
from tarry._stores.contract import Record, Store, Transaction

log = logging.getLogger("tarry")

OVERHEAD = 300  # bytes that a record counts for beyond its value: key, head and indexes
_LEDGER = "cache/size"
_SWEEP_AT, _SWEEP_TO = 0.9, 0.7
_LARGEST_VALUE = 0.25
_PATIENCE = 2.0  # of a writer, for a sweep to make room
_SWEEP_LEASE = 10.0
_PURGE_AT_ONCE = 2000
_ANY_NUMBER = 2**31 - 1  # of finished jobs, so that purging removes none before its time


class _Ledger(msgspec.Struct):
    granted: int = 0  # ever
    freed: int = 0  # ever, as far as the last sweep saw
    sweeper: str = ""
    sweeper_until: float = 0.0


def _ledger(tx: Transaction) -> _Ledger:
    # Without one, nothing is known about the size, but a sweep will tell.
    return decoded(tx.records.get(_LEDGER), _Ledger) or _Ledger()


def purge(store: Store) -> bool:
    """Delete some expired records, and say whether there may be more."""
    return store.purge(_PURGE_AT_ONCE, _ANY_NUMBER).more


class Room:
    def __init__(self, store: Store, capacity: int) -> None:
        self._store, self._capacity = store, capacity
        self._lock = threading.Lock()
        self._allowance = self._drawn = 0
        self._failed = -math.inf
        self._name = new_id()
        self._sweeper = Ticker("sweep", 0.0, self._sweep)
        self._renewed = 0.0
        self.wrote = False

    def reserve(self, size: int) -> bool:
        """Whether `size` more bytes may be written."""
        if size > self._capacity * _LARGEST_VALUE:
            return False
        self.wrote, arrived = True, monotonic()
        while True:
            with self._lock:
                if self._allowance < size:
                    if self._failed > arrived:  # don't queue up behind a silent store
                        return False
                    self._draw(size)
                if self._allowance >= size:
                    self._allowance -= size
                    return True
            if monotonic() > arrived + _PATIENCE:
                return False
            sleep(0.05)

    def close(self) -> None:
        """A sweep is finished first, or short-lived processes would never complete one."""
        while self._sweeper.running:
            sleep(0.01)
        self._sweeper.stop()

    def _draw(self, size: int) -> None:
        # Allowances grow with use, so that a process that writes once wastes little.
        wanted = max(size, min(self._drawn, self._capacity // 64, 1 << 20))

        def decide(tx: Transaction) -> tuple[int, bool]:
            ledger = _ledger(tx)
            used = ledger.granted - ledger.freed + wanted
            granted = wanted if used <= self._capacity else 0
            sweeps = used > self._capacity * _SWEEP_AT and ledger.sweeper_until < tx.now
            if sweeps:
                ledger.sweeper, ledger.sweeper_until = self._name, tx.now + _SWEEP_LEASE
            if granted or sweeps:
                ledger.granted += granted
                tx.put(_LEDGER, encode(ledger))
            return granted, sweeps

        try:
            granted, sweeps = self._store.transact(decide, records=[_LEDGER])
        except StoreUnavailable:
            self._failed = monotonic()
            raise
        self._allowance += granted
        self._drawn += granted
        if sweeps:
            self._sweeper.start()

    def _sweep(self) -> bool:
        try:
            granted = self._update().granted
            for _ in range(self._capacity // OVERHEAD // _PURGE_AT_ONCE + 2):
                if not purge(self._store):
                    break
                self._stay_alive()
            budget = int(self._capacity * _SWEEP_TO)
            used = self._trim(STAMPS, budget // 2)
            used += self._trim(ENTRIES, budget - used)
            self._update(freed=granted - used)
        except StoreUnavailable as error:
            log.debug("A sweep of the cache was cut short: %s", error)
        return False

    def _update(self, freed: int | None = None) -> _Ledger:
        """Renew the right to sweep, or with `freed` end the sweep."""

        def decide(tx: Transaction) -> _Ledger:
            ledger = _ledger(tx)
            if ledger.sweeper == self._name:
                ledger.sweeper_until = tx.now + _SWEEP_LEASE
                if freed is not None:
                    ledger.freed, ledger.sweeper_until = freed, 0.0
                tx.put(_LEDGER, encode(ledger))
            return ledger

        self._renewed = monotonic()
        return self._store.transact(decide, records=[_LEDGER])

    def _stay_alive(self) -> None:
        if monotonic() > self._renewed + _SWEEP_LEASE / 3:
            self._update()

    def _trim(self, prefix: str, budget: int) -> int:
        """Evict the records that are nearest to expiry, and return the size of the rest."""
        now = self._store.now()

        def rank(record: Record) -> int:
            return int(32 * math.log2(1 + max(0.0, (record.expires or now) - now)))

        # Two passes over a histogram, so that memory does not grow with the number of records.
        sizes = Counter[int]()
        for page in record_pages(self._store, prefix, 1000, values=False):
            self._stay_alive()
            for record in page:
                sizes[rank(record)] += record.size + OVERHEAD
        used, quotas = sizes.total(), Counter[int]()
        for level in sorted(sizes):
            quotas[level] = max(0, min(sizes[level], used - budget - quotas.total()))
        for page in record_pages(self._store, prefix, 1000, values=False) if used > budget else ():
            self._stay_alive()
            doomed = []
            for record in page:
                if quotas[level := rank(record)] > 0:
                    quotas[level] -= record.size + OVERHEAD
                    used -= record.size + OVERHEAD
                    doomed.append(record.key)
            if doomed:
                self._delete(doomed)
        return used

    def _delete(self, keys: list[str]) -> None:
        def decide(tx: Transaction) -> None:
            for key in keys:
                tx.delete(key)

        self._store.transact(decide)

"""Counting in memory, and adding the counts to the store's totals every few seconds."""

import threading
from collections import Counter
from typing import NamedTuple

import msgspec

from tarry._cache.policy import CachePolicy
from tarry._cache.records import rewrite, try_decode
from tarry._core.alerting import post_alert
from tarry._core.clock_steps import stepped_back_by
from tarry._stores.contract import Store, Transaction

STATS = "cache/stats/"
HOURS = 24
STAMPEDE_WAITERS = 20  # callers waiting for one load
_STAMPEDE_SECONDS = 0.1  # a shorter wait harms nobody
_LOADS_KEPT = 8
_ALERT_EVERY = 900.0
_MAX_FAMILIES = 200


class CacheCounters:
    """Counters that only grow. A hit costs one increment, with no lock. The names are stored."""

    __slots__ = (
        "avoided", "errors", "hits", "load_time", "loads", "misses", "stale", "timeouts",
        "unstored",
    )  # fmt: skip

    def __init__(self) -> None:
        self.hits = self.stale = self.misses = self.avoided = 0
        self.loads = self.errors = self.timeouts = self.unstored = 0
        self.load_time = 0.0


class StoredPolicy(msgspec.Struct):
    """As much of a policy as the report needs."""

    prefix: str = msgspec.field(name="folder")
    ttl: float = 0.0
    stale: float = 0.0
    grace: float = 0.0
    jitter: float = 0.0
    strict: bool = False


class LoadWaiters(msgspec.Struct):
    waiters: int
    seconds: float
    at: float = 0.0


class StatsRecord(msgspec.Struct):
    """A function's record. `hours` holds sums by hour since the epoch, and the peak of waiters."""

    settings: StoredPolicy
    hours: dict[int, dict[str, float]] = {}
    # By the token of the load's lease, so that the waiters of all processes add up
    waiters_by_load: dict[str, LoadWaiters] = msgspec.field(default_factory=dict, name="piles")
    alerted_at: float = msgspec.field(default=0.0, name="alerted")


class _FunctionStats:
    def __init__(self, prefix: str) -> None:
        self.counts, self.settings = CacheCounters(), StoredPolicy(prefix)
        self.policy: CachePolicy | None = None
        self.flushed = dict.fromkeys(CacheCounters.__slots__, 0.0)
        self.waiters_by_load: dict[str, LoadWaiters] = {}


class _StatsDelta(NamedTuple):
    name: str
    local: _FunctionStats
    totals: dict[str, float]
    waiters_by_load: dict[str, LoadWaiters]


class StatsCollector:
    def __init__(self, store: Store, main: Store) -> None:
        self._store, self._main = store, main
        self._by_name: dict[str, _FunctionStats] = {}
        self._lock, self._flushing = threading.Lock(), threading.Lock()

    def counts(self, name: str, prefix: str, policy: CachePolicy | None) -> CacheCounters:
        local = self._by_name.get(name)
        if local is None:
            if name.endswith(":*") and len(self._by_name) >= _MAX_FAMILIES:
                return (
                    CacheCounters()
                )  # keys made of users' input must not grow the report for ever
            local = self._by_name.setdefault(name, _FunctionStats(prefix))
        local.policy = policy or local.policy
        return local.counts

    def calls(self) -> int:
        return sum(it.counts.hits + it.counts.misses for it in self._by_name.copy().values())

    def record_waiters(self, name: str, lease: str, waiters: int, seconds: float) -> None:
        if waiters and (local := self._by_name.get(name)):
            with self._lock:
                _add_waiters(local.waiters_by_load, lease, LoadWaiters(waiters, seconds))
                if len(local.waiters_by_load) > _LOADS_KEPT:
                    del local.waiters_by_load[
                        min(local.waiters_by_load, key=lambda it: local.waiters_by_load[it].waiters)
                    ]

    def flush(self) -> None:
        with self._flushing:
            deltas = []
            for name, local in self._by_name.copy().items():
                totals = {field: getattr(local.counts, field) for field in CacheCounters.__slots__}
                with self._lock:
                    waiters_by_load, local.waiters_by_load = local.waiters_by_load, {}
                if totals != local.flushed or waiters_by_load:
                    deltas.append(_StatsDelta(name, local, totals, waiters_by_load))
            if not deltas:
                return
            alerts = self._store.transact(
                lambda tx: [(it.name, waiting) for it in deltas if (waiting := _merge(tx, it))],
                records=[STATS + it.name for it in deltas],
            )
            for it in deltas:
                it.local.flushed = it.totals
            if alerts:
                self._main.transact(lambda tx: _alert(tx, alerts))


def _add_waiters(
    waiters_by_load: dict[str, LoadWaiters], lease: str, more: LoadWaiters
) -> LoadWaiters:
    waiting = waiters_by_load.setdefault(lease, LoadWaiters(0, 0.0))
    waiting.waiters += more.waiters
    waiting.seconds = max(waiting.seconds, more.seconds)
    return waiting


def _merge(tx: Transaction, deltas: _StatsDelta) -> LoadWaiters | None:
    """Add one process's counts to the record. Returns a stampede that needs an alert, if any."""
    key, local, hour = STATS + deltas.name, deltas.local, int(tx.now // 3600)
    stats = try_decode(tx.records.get(key), StatsRecord) or StatsRecord(local.settings)
    _correct_times(stats, tx.now)
    if it := local.policy:
        prefix = local.settings.prefix
        stats.settings = StoredPolicy(prefix, it.ttl, it.stale, it.grace, it.jitter, it.strict)
    sums: dict[str, float] = Counter(stats.hours.get(hour, {}))  # type: ignore[assignment]
    for field, total in deltas.totals.items():
        if added := total - local.flushed[field]:
            sums[field] = round(sums[field] + added, 6)
    stampede = None
    for lease, more in deltas.waiters_by_load.items():
        waiting = _add_waiters(stats.waiters_by_load, lease, more)
        waiting.at = tx.now
        sums["peak"] = max(sums["peak"], waiting.waiters)
        if waiting.waiters >= STAMPEDE_WAITERS and waiting.seconds >= _STAMPEDE_SECONDS:
            sums["pile_up"] = max(sums["pile_up"], waiting.waiters)
            if tx.now > stats.alerted_at + _ALERT_EVERY:
                stats.alerted_at, stampede = tx.now, waiting
    recent = [item for item in stats.waiters_by_load.items() if item[1].at > tx.now - 60]
    stats.waiters_by_load = dict(sorted(recent, key=lambda item: -item[1].waiters)[:_LOADS_KEPT])
    stats.hours = {h: it for h, it in stats.hours.items() if h > hour - HOURS} | {hour: sums}
    rewrite(tx, key, stats, tx.now + HOURS * 3600)
    return stampede


def _correct_times(stats: StatsRecord, now: float) -> None:
    """Move times that are in the future to now, after the store's clock has stepped back."""
    stats.alerted_at -= stepped_back_by(stats.alerted_at, now)
    for waiting in stats.waiters_by_load.values():
        waiting.at -= stepped_back_by(waiting.at, now)
    hour = int(now // 3600)
    for future in [it for it in stats.hours if it > hour]:
        sums = stats.hours.setdefault(hour, {})
        for field, value in stats.hours.pop(future).items():
            before = sums.get(field, 0)
            sums[field] = max(before, value) if field in ("peak", "pile_up") else before + value


def _alert(tx: Transaction, alerts: list[tuple[str, LoadWaiters]]) -> None:
    for name, waiting in alerts:
        message = (
            f"at least {waiting.waiters} callers waited up to {waiting.seconds:.1f} s "
            f"for one load of {name}. `tarry cache` says what would help"
        )
        post_alert(tx, "stampede", name, message)

"""Counting in memory, and adding the counts to the store's every few seconds."""

import threading
from collections import Counter
from typing import NamedTuple

import msgspec

from tarry._cache.entries import decoded, encode
from tarry._cache.policy import Policy
from tarry._core.alerting import post_alert
from tarry._stores.contract import Store, Transaction

STATS = "cache/stats/"
HOURS = 24
PILE_UP = 20  # callers waiting for one load
_PILE_SECONDS = 0.1  # a shorter wait harms nobody
_PILES_KEPT = 8
_ALERT_EVERY = 900.0
_MOST_FAMILIES = 200


class Counts:
    """Only ever added to. A hit costs one increment, with no lock."""

    __slots__ = (
        "avoided", "errors", "hits", "load_time", "loads", "misses", "stale", "timeouts",
        "unstored",
    )  # fmt: skip

    def __init__(self) -> None:
        self.hits = self.stale = self.misses = self.avoided = 0
        self.loads = self.errors = self.timeouts = self.unstored = 0
        self.load_time = 0.0


class Settings(msgspec.Struct):
    """As much of a policy as the report needs."""

    folder: str
    ttl: float = 0.0
    stale: float = 0.0
    grace: float = 0.0
    jitter: float = 0.0
    strict: bool = False


class Pile(msgspec.Struct):
    waiters: int
    seconds: float
    at: float = 0.0


class Figures(msgspec.Struct):
    """A function's record. `hours` holds sums by hour since the epoch, and the peak of waiters."""

    settings: Settings
    hours: dict[int, dict[str, float]] = {}
    piles: dict[str, Pile] = {}  # by lease, so that each process's waiters add up
    alerted: float = 0.0


class _Tally:
    def __init__(self, folder: str) -> None:
        self.counts, self.settings = Counts(), Settings(folder)
        self.policy: Policy | None = None
        self.flushed = dict.fromkeys(Counts.__slots__, 0.0)
        self.piles: dict[str, Pile] = {}


class _News(NamedTuple):
    name: str
    tally: _Tally
    totals: dict[str, float]
    piles: dict[str, Pile]


class Stats:
    def __init__(self, store: Store, main: Store) -> None:
        self._store, self._main = store, main
        self._tallies: dict[str, _Tally] = {}
        self._lock, self._flushing = threading.Lock(), threading.Lock()

    def counts(self, name: str, folder: str, policy: Policy | None) -> Counts:
        tally = self._tallies.get(name)
        if tally is None:
            if name.endswith(":*") and len(self._tallies) >= _MOST_FAMILIES:
                return Counts()  # keys made of users' input must not grow the report for ever
            tally = self._tallies.setdefault(name, _Tally(folder))
        tally.policy = policy or tally.policy
        return tally.counts

    def calls(self) -> int:
        return sum(it.counts.hits + it.counts.misses for it in self._tallies.copy().values())

    def pile(self, name: str, lease: str, waiters: int, seconds: float) -> None:
        if waiters and (tally := self._tallies.get(name)):
            with self._lock:
                _add_pile(tally.piles, lease, Pile(waiters, seconds))
                if len(tally.piles) > _PILES_KEPT:
                    del tally.piles[min(tally.piles, key=lambda it: tally.piles[it].waiters)]

    def flush(self) -> None:
        with self._flushing:
            news = []
            for name, tally in self._tallies.copy().items():
                totals = {field: getattr(tally.counts, field) for field in Counts.__slots__}
                with self._lock:
                    piles, tally.piles = tally.piles, {}
                if totals != tally.flushed or piles:
                    news.append(_News(name, tally, totals, piles))
            if not news:
                return
            alerts = self._store.transact(
                lambda tx: [(it.name, pile) for it in news if (pile := _merge(tx, it))],
                records=[STATS + it.name for it in news],
            )
            for it in news:
                it.tally.flushed = it.totals
            if alerts:
                self._main.transact(lambda tx: _alert(tx, alerts))


def _add_pile(piles: dict[str, Pile], lease: str, more: Pile) -> Pile:
    pile = piles.setdefault(lease, Pile(0, 0.0))
    pile.waiters += more.waiters
    pile.seconds = max(pile.seconds, more.seconds)
    return pile


def _merge(tx: Transaction, news: _News) -> Pile | None:
    """Add one process's counts to the record. Returns a pile-up that calls for an alert."""
    key, tally, hour = STATS + news.name, news.tally, int(tx.now // 3600)
    figures = decoded(tx.records.get(key), Figures) or Figures(tally.settings)
    if it := tally.policy:
        folder = tally.settings.folder
        figures.settings = Settings(folder, it.ttl, it.stale, it.grace, it.jitter, it.strict)
    sums: dict[str, float] = Counter(figures.hours.get(hour, {}))  # type: ignore[assignment]
    for field, total in news.totals.items():
        if added := total - tally.flushed[field]:
            sums[field] = round(sums[field] + added, 6)
    alarming = None
    for lease, more in news.piles.items():
        pile = _add_pile(figures.piles, lease, more)
        pile.at = tx.now
        sums["peak"] = max(sums["peak"], pile.waiters)
        if pile.waiters >= PILE_UP and pile.seconds >= _PILE_SECONDS:
            sums["pile_up"] = max(sums["pile_up"], pile.waiters)
            if tx.now > figures.alerted + _ALERT_EVERY:
                figures.alerted, alarming = tx.now, pile
    recent = [item for item in figures.piles.items() if item[1].at > tx.now - 60]
    figures.piles = dict(sorted(recent, key=lambda item: -item[1].waiters)[:_PILES_KEPT])
    figures.hours = {h: it for h, it in figures.hours.items() if h > hour - HOURS} | {hour: sums}
    tx.put(key, encode(figures), tx.now + HOURS * 3600)
    return alarming


def _alert(tx: Transaction, alerts: list[tuple[str, Pile]]) -> None:
    for name, pile in alerts:
        message = (
            f"at least {pile.waiters} callers waited up to {pile.seconds:.1f} s for one load of "
            f"{name}. `tarry cache` says what would help"
        )
        post_alert(tx, "stampede", name, message)

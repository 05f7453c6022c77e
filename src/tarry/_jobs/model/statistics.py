"""What workers have done, in buckets of time.

Every report is added to a bucket of each tier, and each bucket expires. So the space is bounded.
A bucket has one record for the totals. Its queues and its tasks are each spread over a few more,
so that neither a report nor a chart grows with their number.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, field

from tarry._jobs.model import activity
from tarry._jobs.model.activity import Activity
from tarry._stores.contract import Store, Transaction

Kind = Literal["all", "queue", "task"]
Subject = tuple[Kind, str]
ALL: Subject = ("all", "")

_SHARDS = 16
_SHORTEST, _RATIO = 0.001, 1.2  # a histogram's first bin, and the growth of the next ones


class Tier(NamedTuple):
    step: int
    kept_for: int


TIERS = (
    Tier(10, 900),
    Tier(60, 3600),
    Tier(900, 86400),
    Tier(7200, 7 * 86400),
    Tier(43200, 30 * 86400),
)


class Histogram(msgspec.Struct, array_like=True, gc=False):
    """Of times. A percentile is within 10% of the true one, or within a millisecond."""

    bins: dict[int, int] = {}
    longest: float = 0.0

    def note(self, seconds: float, count: int) -> None:
        place = math.ceil(math.log(seconds / _SHORTEST, _RATIO)) if seconds > _SHORTEST else 0
        self.bins[place] = self.bins.get(place, 0) + count
        self.longest = max(self.longest, seconds)

    def add(self, other: "Histogram") -> None:
        bins = self.bins
        for place, count in other.bins.items():
            bins[place] = bins.get(place, 0) + count
        self.longest = max(self.longest, other.longest)

    def percentiles(self, *shares: float) -> list[float]:
        """`shares` rise from above 0 to 1."""
        total, seen, found = sum(self.bins.values()), 0, list[float]()
        for place in sorted(self.bins):
            seen += self.bins[place]
            while len(found) < len(shares) and seen >= shares[len(found)] * total:
                found.append(min(_SHORTEST * _RATIO ** (place - 0.5), self.longest))
        return found


class Summary(msgspec.Struct, array_like=True, gc=False):
    succeeded: int = 0
    failed: int = 0  # attempts, not jobs
    queue_wait: float = 0  # the longest wait that was seen for the first job of a queue
    waits: Histogram = field(default_factory=Histogram)
    durations: Histogram = field(default_factory=Histogram)

    def add(self, other: "Summary") -> None:
        self.succeeded += other.succeeded
        self.failed += other.failed
        self.queue_wait = max(self.queue_wait, other.queue_wait)
        self.waits.add(other.waits)
        self.durations.add(other.durations)


_decode_names = msgspec.msgpack.Decoder(dict[str, Raw]).decode
_decode_all = msgspec.msgpack.Decoder(dict[str, Summary]).decode
_decode = msgspec.msgpack.Decoder(Summary).decode


def _shard(subject: Subject) -> str:
    kind, name = subject
    return kind if subject == ALL else f"{kind}{zlib.crc32(name.encode()) % _SHARDS:x}"


def _key(tier: Tier, shard: str, start: int) -> str:
    return f"history/{tier.step}/{shard}/{start:012d}"


def report(store: Store, done: Mapping[Subject, Summary], now: float) -> None:
    """Add to the current buckets. A bucket with a record of the totals had a live worker."""
    shards: dict[str, dict[str, Summary]] = {_shard(ALL): {}}
    for subject, summary in done.items():
        shards.setdefault(_shard(subject), {})[subject[1]] = summary
    starts = {tier: int(now) // tier.step * tier.step for tier in TIERS}

    by_queue = {
        name: Activity(own.succeeded, own.failed, own.queue_wait)
        for (kind, name), own in done.items()
        if kind == "queue"
    }

    def decide(tx: Transaction) -> None:
        if by_queue:
            activity.add(tx, by_queue, now)
        for tier, start in starts.items():
            for shard, by_name in shards.items():
                key = _key(tier, shard, start)
                stored = _decode_names(tx.records[key]) if key in tx.records else {}
                changed = {name: _decode(stored[name]) for name in by_name.keys() & stored.keys()}
                for name, summary in changed.items():
                    summary.add(by_name[name])
                data = msgspec.msgpack.encode({**stored, **by_name, **changed})
                tx.put(key, data, start + tier.kept_for + tier.step)

    keys = [_key(tier, shard, at) for tier, at in starts.items() for shard in shards]
    store.transact(decide, records=[*keys, activity.key_at(now)])


def buckets_for(period: float, now: float) -> tuple[Tier, range]:
    """The finest tier that goes back so far, and the starts of its buckets until now."""
    tier = next(tier for tier in TIERS if period <= tier.kept_for)
    end = (int(now) // tier.step + 1) * tier.step
    return tier, range(end - math.ceil(period / tier.step) * tier.step, end, tier.step)


def series(store: Store, subject: Subject, tier: Tier, starts: range) -> dict[int, Summary]:
    """One subject's buckets, by their start. Those in which no worker reported are absent."""
    shard, name = _shard(subject), subject[1]
    stored = store.read({_key(tier, one, at) for one in (shard, _shard(ALL)) for at in starts})
    found = {at: Summary() for at in starts if _key(tier, _shard(ALL), at) in stored}
    for at in found:
        if (data := stored.get(_key(tier, shard, at))) and (own := _decode_names(data).get(name)):
            found[at] = _decode(own)
    if subject[0] != "task" and tier.kept_for <= activity.KEPT_FOR:
        found |= _of_first_release(store, subject, tier, [at for at in starts if at not in found])
    return found


def _of_first_release(
    store: Store, subject: Subject, tier: Tier, gaps: list[int]
) -> dict[int, Summary]:
    """Its workers store only counts by queue."""
    starts = [at for gap in gaps for at in range(gap, gap + tier.step, activity.BUCKET)]
    found: dict[int, Summary] = defaultdict(Summary)
    for at, by_queue in activity.read(store, starts).items():
        total = found[at // tier.step * tier.step]
        for queue, done in by_queue.items():
            if subject in (ALL, ("queue", queue)):
                total.add(Summary(done.succeeded, done.failed, done.wait))
    return found


def totals(store: Store, kind: Kind, tier: Tier, starts: range) -> dict[str, Summary]:
    """The sums of these buckets for every queue, or for every task."""
    found: dict[str, Summary] = {}
    for data in _read_all(store, kind, tier, starts):
        for name, summary in _decode_all(data).items():
            if (total := found.setdefault(name, summary)) is not summary:
                total.add(summary)
    return found


class AttemptCounts(msgspec.Struct, array_like=True, gc=False):
    """The first fields of `Summary`, which are much quicker to read than the rest."""

    succeeded: int = 0
    failed: int = 0


_decode_counts = msgspec.msgpack.Decoder(dict[str, AttemptCounts]).decode


def attempts_by_task(store: Store, period: float, now: float) -> dict[str, AttemptCounts]:
    found: dict[str, AttemptCounts] = defaultdict(AttemptCounts)
    for data in _read_all(store, "task", *buckets_for(period, now)):
        for name, counts in _decode_counts(data).items():
            found[name].succeeded += counts.succeeded
            found[name].failed += counts.failed
    return found


def _read_all(store: Store, kind: Kind, tier: Tier, starts: range) -> Iterable[bytes]:
    buckets = _fewest_buckets(tier, starts)
    keys = [_key(one, f"{kind}{n:x}", at) for one, at in buckets for n in range(_SHARDS)]
    return store.read(keys).values()


def _fewest_buckets(tier: Tier, starts: range) -> Iterable[tuple[Tier, int]]:
    """Buckets that cover the same time, with coarser ones wherever those fit."""
    at = starts.start
    while at < starts.stop:
        coarsest = max(one for one in TIERS if one >= tier and at % one.step == 0)
        yield coarsest, at
        at += coarsest.step

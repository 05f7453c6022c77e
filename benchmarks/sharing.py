"""Fairness, order, bulk tasks and shared limits."""

import random
import statistics
import time

from benchmarks import figures, stopwatch, tenants
from benchmarks.figures import show
from benchmarks.harness import Workers, drain_seconds, succeeded, table, wait_for
from benchmarks.kinds import app, enqueue, hot_limit, plain
from benchmarks.servers import STORES, parser_with_stores
from benchmarks.trial import trial

JOBS = 100_000
SLOTS = 16
DRAINS = {
    "plain": lambda n: plain.prepare(n, 0),
    "fair": lambda n: tenants.fair.prepare(n, n % 10_000),
    "fair_few": lambda n: tenants.fair.prepare(n, n % 1000),
    "ordered": lambda n: tenants.ordered.prepare(n, n % tenants.ORDERED_KEYS),
    "bulk": tenants.bulk.prepare,
    "own_limit": lambda n: hot_limit.prepare(n, 0),
    "shared_limit": lambda n: tenants.shared[n % 2].prepare(n, 0),
}


def worker(*flags):
    return Workers([["tarry", "worker", f"{tenants.__name__}:app", "-p2", "-t8", *flags]])


def drain(name):
    jobs = 8000 if "limit" in name else JOBS
    enqueue(list(map(DRAINS[name], range(jobs))))
    with worker():
        found = {"rate": jobs / drain_seconds(jobs, lambda: succeeded(app) == jobs)}
        if name == "bulk":
            sizes = [size for size in stopwatch.shared.starts[-jobs - 1 :] if size]
            found["full"] = sizes.count(500) / len(sizes)
            found["late"] = (
                max(_start_of(tenants.bulk.prepare(jobs + n), jobs + n) for n in range(5)) - 500
            )
    return found


def _start_of(call, number):
    """Milliseconds from an enqueue to the job's start."""
    asked = time.monotonic()
    app.enqueue_many([call])
    wait_for(lambda: stopwatch.shared.counts[number], 0.005, 60)
    return 1000 * (stopwatch.shared.starts[number] - asked)


def turns():
    watch, slow = stopwatch.shared, tenants.slow

    def started_in(seconds, *ranges):
        before = [watch.counts[part].tobytes().count(1) for part in ranges]
        began = time.monotonic()
        time.sleep(seconds)
        after = [watch.counts[part].tobytes().count(1) for part in ranges]
        return [(b - a) / (time.monotonic() - began) for a, b in zip(before, after, strict=True)]

    enqueue([slow.prepare(number, "busy") for number in range(JOBS)])
    first, second = slice(JOBS), slice(JOBS + 100, JOBS + 5100)
    with worker():
        wait_for(lambda: watch.counts[200], limit=60)
        (alone,) = started_in(8, first)
        waits = [_start_of(slow.prepare(n, f"tenant {n}"), n) for n in range(JOBS, JOBS + 30)]
        enqueue([slow.prepare(n, "heavy") for n in range(second.start, second.stop)])
        light, heavy = started_in(5, first, second)
    return {"busy": alone * tenants.SECONDS / SLOTS, "wait": max(waits), "ratio": heavy / light}


def faults():
    """Ordered jobs, of which 2% fail, on two workers of which one is killed every two seconds."""
    enqueue([tenants.flaky.prepare(n, n % tenants.ORDERED_KEYS) for n in range(JOBS)])
    kills, seeded = 0, random.Random(1)
    with worker("--lease", "2"):
        while succeeded(app) < JOBS:
            with worker("--lease", "2"):
                time.sleep(1.5 + seeded.random())
            kills += 1
    return {"inversions": stopwatch.shared.counts[tenants.INVERSIONS], "kills": kills}


def change():
    """From `limits.set` until 15 more jobs have started, on two workers."""
    app.limits.set("shared", 1)
    enqueue([tenants.held.prepare(number) for number in range(100)])
    with worker(), worker():
        wait_for(lambda: stopwatch.shared.pending(100) < 100, limit=60)
        time.sleep(2)
        asked = time.monotonic()
        app.limits.set("shared", 16)
        wait_for(lambda: stopwatch.shared.pending(100) == 84, 0.002, 60)
        return {"ms": 1000 * (time.monotonic() - asked)}


ROWS = {
    "Plain jobs a second": ("plain.rate", ",.0f"),
    "Fair, 10,000 tenants: of plain": ("fair.share", ".0%"),
    "Fair, 1,000 tenants: of plain": ("fair_few.share", ".0%"),
    "Longest wait of another tenant behind 100,000 jobs of 50 ms, in ms": ("turns.wait", ".0f"),
    "Slots that a lone tenant keeps busy": ("turns.busy", ".0%"),
    "Jobs of weight 3 for each of weight 1": ("turns.ratio", ".2f"),
    "Ordered, 1,000 keys: of plain": ("ordered.share", ".0%"),
    "Inversions with retries and kills": ("faults.inversions", ".0f"),
    "Workers killed meanwhile": ("faults.kills", ".0f"),
    "Bulk, groups of 500: of plain": ("bulk.share", ".0%"),
    "Groups that were full": ("bulk.full", ".0%"),
    "A lone item's start after its `wait`, in ms": ("bulk.late", ".0f"),
    "A shared limit's rate, of a task's own": ("shared_limit.of_own", ".0%"),
    "Until a changed limit takes effect, in ms": ("change.ms", ".0f"),
}


def main():
    parser = parser_with_stores(__doc__)
    parts = [*DRAINS, "turns", "faults", "change"]
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    args = parser.parse_args()
    for store in args.stores:
        names = [name for name in DRAINS if name in args.only and name != "plain"]
        plains = [trial(drain, store, "plain")["rate"]] if names else []
        for name in names:
            figures.record(f"sharing.{name}", store, drain, name)
        if rates := {n: rate for n in names if (rate := figures.get(f"sharing.{n}.rate", store))}:
            base = statistics.mean([*plains, trial(drain, store, "plain")["rate"]])
            shares = {f"sharing.{name}.share": rate / base for name, rate in rates.items()}
            if {"own_limit", "shared_limit"} <= rates.keys():
                shares["sharing.shared_limit.of_own"] = rates["shared_limit"] / rates["own_limit"]
            figures.put(store, {"sharing.plain.rate": base, **shares})
        for part in (turns, faults, change):
            if part.__name__ in args.only:
                figures.record(f"sharing.{part.__name__}", store, part)
    rows = [(t, *(show(f"sharing.{k}", s, f) for s in STORES)) for t, (k, f) in ROWS.items()]
    print(table(("", *STORES), rows))
    figures.exit_if_failed()


if __name__ == "__main__":
    main()

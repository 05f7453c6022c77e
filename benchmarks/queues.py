"""No-op jobs on tarry and its peers, in alternating rounds on fresh private servers."""

import argparse
import json
import statistics
import sys

from benchmarks import chart
from benchmarks.harness import in_subprocess, table
from benchmarks.servers import server

# For each store, the libraries and how many jobs give each a drain of a few seconds.
# The first peer is the one that ratios refer to.
FIELD = {
    "sqlite": {"huey": 5000, "tarry": 100_000, "tarry_async": 60_000},
    "postgres": {"pgqueuer": 30_000, "tarry": 60_000, "tarry_async": 40_000},
    "redis": {
        "taskiq": 10_000,
        "dramatiq": 8000,
        "celery": 3000,
        "tarry": 80_000,
        "tarry_async": 50_000,
    },
    "mysql": {"celery": 400, "tarry": 30_000, "tarry_async": 25_000},
}
HEADER = (
    "Store", "Library", "Drain, jobs/s", "Range", "Over first", "Enqueue/s", "100 callers",
    "Bulk/s", "Pickup p50, ms", "RSS, MiB",
)  # fmt: skip


def compare(store, rounds, only):
    libraries = {name: n for name, n in FIELD[store].items() if not only or name in only}
    results = {name: [] for name in libraries}
    for _ in range(rounds):
        for name, jobs in libraries.items():
            with server(store) as fresh:
                figures = json.loads(in_subprocess("benchmarks.measure", fresh.url, name, jobs))
            print(store, name, {k: round(v, 1) for k, v in figures.items()}, file=sys.stderr)
            results[name].append(figures)
    return results


def rows(store, results):
    def median(runs, key, form=",.0f"):
        return format(statistics.median(r[key] for r in runs), form) if key in runs[0] else "-"

    base = next(iter(results.values()))
    for name, runs in results.items():
        drains = [run["drain"] for run in runs]
        ratio = statistics.median(d / b["drain"] for d, b in zip(drains, base, strict=True))
        yield (
            store, name.replace("_", ", "), median(runs, "drain"),
            f"{min(drains):,.0f}-{max(drains):,.0f}", f"{ratio:.1f}x", median(runs, "single"),
            median(runs, "concurrent"), median(runs, "bulk"), median(runs, "pickup", ".1f"),
            median(runs, "memory"),
        )  # fmt: skip


def drain_rates(results):
    return {
        name.replace("_", ", "): statistics.median(run["drain"] for run in runs)
        for name, runs in results.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", default=list(FIELD), choices=list(FIELD))
    parser.add_argument("--only", nargs="+", default=[], metavar="LIBRARY")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    results = {store: compare(store, args.rounds, args.only) for store in args.stores}
    print(table(HEADER, [row for store in results for row in rows(store, results[store])]))
    if not args.only and args.stores == list(FIELD):
        chart.draw({store: drain_rates(libraries) for store, libraries in results.items()})


if __name__ == "__main__":
    main()

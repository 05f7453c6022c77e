"""No-op jobs on tarry and its peers, in alternating rounds on fresh private servers."""

import json
import statistics
import sys

from benchmarks import chart, figures
from benchmarks.figures import show
from benchmarks.harness import in_subprocess, table
from benchmarks.servers import parser_with_stores, server

# For each store, the libraries and how many jobs give each a drain of a few seconds.
# Ratios refer to the first. The first two run in every round, and the others only once.
FIELD = {
    "sqlite": {"huey": 5000, "tarry": 100_000, "tarry_async": 60_000},
    "postgres": {"pgqueuer": 30_000, "tarry": 60_000, "tarry_async": 40_000},
    "redis": {
        "taskiq": 10_000,
        "tarry": 80_000,
        "tarry_async": 50_000,
        "dramatiq": 8000,
        "celery": 3000,
    },
    "mysql": {"celery": 400, "tarry": 30_000, "tarry_async": 25_000},
}
HEADER = (
    "Store", "Library", "Drain, jobs/s", "Range", "Over first", "Enqueue/s", "100 callers",
    "Bulk/s", "Pickup p50, ms", "RSS, MiB",
)  # fmt: skip


def compare(store, rounds, only):
    libraries = [name for name in FIELD[store] if not only or name in only]
    results = {name: [] for name in libraries}
    for name in libraries + libraries[:2] * (rounds - 1):
        with server(store) as fresh:
            run = json.loads(
                in_subprocess("benchmarks.measure", fresh.url, name, FIELD[store][name])
            )
        print(store, name, {k: round(v, 1) for k, v in run.items()}, file=sys.stderr)
        results[name].append(run)
    return results


def record(store, results):
    first = results.get(next(iter(FIELD[store])), [])
    for name, runs in results.items():
        values = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        if len(drains := [run["drain"] for run in runs]) > 1:
            values |= {"slowest": min(drains), "fastest": max(drains)}
        if pairs := list(zip(runs, first, strict=False)):
            for ratio, key in (("ratio", "drain"), ("pickup_ratio", "pickup")):
                values[ratio] = statistics.median(run[key] / base[key] for run, base in pairs)
        figures.forget(f"queues.{name}.", store)
        figures.put(store, {f"queues.{name}.{key}": value for key, value in values.items()})


def row(store, name):
    def cell(key, form=",.0f", unit=""):
        text = show(f"queues.{name}.{key}", store, form)
        return text if text == "-" else text + unit

    return (
        store, name.replace("_", ", "), cell("drain"), cell("slowest", unit=f"-{cell('fastest')}"),
        cell("ratio", ".1f", "x"), cell("single"), cell("concurrent"), cell("bulk"),
        cell("pickup", ".1f"), cell("memory"),
    )  # fmt: skip


def drain_rates(store):
    rates = {name: figures.get(f"queues.{name}.drain", store) for name in FIELD[store]}
    return {name.replace("_", ", "): rate for name, rate in rates.items() if rate}


def main():
    parser = parser_with_stores(__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="LIBRARY")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for store in args.stores:
        record(store, compare(store, args.rounds, args.only))
    print(table(HEADER, [row(store, name) for store in FIELD for name in FIELD[store]]))
    if figures.KEEPING and all(rates := [drain_rates(store) for store in FIELD]):
        chart.draw(dict(zip(FIELD, rates, strict=True)))


if __name__ == "__main__":
    main()

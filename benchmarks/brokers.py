"""No-op jobs through one private RabbitMQ node: tarry, Celery and Dramatiq, in alternating rounds.

All confirm each publish and lose no job when a worker dies.
"""

import argparse
import json
import os
import statistics
import sys
from typing import NamedTuple

from benchmarks.harness import in_subprocess, table
from benchmarks.servers import server
from tests.brokers.servers import RabbitMQ


class Entrant(NamedTuple):
    library: str
    queue: str
    jobs: int


# The peers are on their default, classic queues. The last row shows whether memory follows the
# backlog.
FIELD = [
    Entrant("celery", "classic", 5000),
    Entrant("dramatiq", "classic", 8000),
    Entrant("tarry", "classic", 40_000),
    Entrant("tarry", "quorum", 40_000),
    Entrant("tarry", "quorum", 200_000),
]
HEADER = (
    "Library", "Queue", "Backlog", "Drain, jobs/s", "Range", "Over faster peer", "Enqueue/s",
    "1,000 callers", "Pickup p50, ms", "RSS, MiB",
)  # fmt: skip
TARRYS_QUEUE = "tarry.default.default"


def measure(node, entrant, store):
    with node.channel() as channel:
        for name in ("celery", "default", TARRYS_QUEUE):
            channel.queue_delete(name)
        if entrant[:2] == ("tarry", "classic"):
            channel.queue_declare(TARRYS_QUEUE, durable=True)
    with server(store) as fresh:
        os.environ["BENCH_STORE"] = fresh.url
        peer = f"{entrant.library}_rabbitmq"
        figures = json.loads(in_subprocess("benchmarks.measure", node.url, peer, entrant.jobs))
    print(*entrant, {key: round(value, 1) for key, value in figures.items()}, file=sys.stderr)
    return figures


def rows(results):
    def median(runs, key, form=",.0f"):
        return format(statistics.median(r[key] for r in runs), form) if key in runs[0] else "-"

    peers = [runs for entrant, runs in results.items() if entrant.library != "tarry"]
    best = [max(run["drain"] for run in same_round) for same_round in zip(*peers, strict=True)]
    for entrant, runs in results.items():
        drains = [run["drain"] for run in runs]
        ratios = [drain / peer for drain, peer in zip(drains, best, strict=False)]
        yield (
            entrant.library, entrant.queue, f"{entrant.jobs:,}", median(runs, "drain"),
            f"{min(drains):,.0f}-{max(drains):,.0f}",
            f"{statistics.median(ratios):.1f}x" if ratios else "-",
            median(runs, "single"), median(runs, "bulk"), median(runs, "pickup", ".1f"),
            median(runs, "memory"),
        )  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="sqlite", help="behind tarry's broker")
    parser.add_argument("--only", nargs="+", default=[], metavar="LIBRARY")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of every backlog")
    args = parser.parse_args()
    results = {
        entrant._replace(jobs=round(entrant.jobs * args.scale)): []
        for entrant in FIELD
        if not args.only or entrant.library in args.only
    }
    with RabbitMQ(consumer_timeout=1800, schedulers=os.cpu_count()) as node:
        for _ in range(args.rounds):
            for entrant, runs in results.items():
                runs.append(measure(node, entrant, args.store))
    print(table(HEADER, rows(results)))


if __name__ == "__main__":
    main()

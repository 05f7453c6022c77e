"""Requests, bytes and connections, counted between tarry and the server."""

import contextlib
import os
import statistics
import subprocess
import time

import tarry
from benchmarks import figures, kinds, stopwatch
from benchmarks.dashboard import dashboard
from benchmarks.drains import LOADS, QUEUES, worker
from benchmarks.harness import drain_seconds, succeeded, table
from benchmarks.kinds import app, calls, enqueue, plain
from benchmarks.link import Link
from benchmarks.servers import STORES, parser_with_stores
from benchmarks.stopwatch import URL

ARGUMENT = 900 * 1024
MIB = 2**20
PAGES = {"overview": "/", "queues": "/queues", "metrics": "/metrics"}
ROWS = {
    "bulk.cancel_seconds": ("Cancel a backlog: seconds", ".1f"),
    "bulk.cancel_requests": ("Cancel: requests for 1,000 jobs", ",.1f"),
    "bulk.replay_seconds": ("Replay it: seconds", ".1f"),
    "bulk.replay_requests": ("Replay: requests for 1,000 jobs", ",.1f"),
    "payload.100": ("MiB moved by 100 steps", ".2f"),
    "payload.1000": ("By 1,000 steps", ".2f"),
    "payload.100_large": ("By 100 steps, with a 900 KiB argument", ".2f"),
    "payload.1000_large": ("By 1,000 steps, with that argument", ".2f"),
    "connections.8": ("Connections of a worker with 4 x 8 slots", ".0f"),
    "connections.32": ("With 4 x 32 slots", ".0f"),
    "queues.poll": (f"Requests for a poll of {QUEUES} queues", ",.0f"),
    "queues.overview": ("For the dashboard's overview", ",.0f"),
    "queues.queues": ("For its page of queues", ",.0f"),
    "queues.metrics": ("For a metrics scrape", ",.0f"),
}


def bulk(jobs):
    enqueue(calls(plain, jobs))
    result = {}
    for command, before, after in (
        ("cancel", "ready", "cancelled"),
        ("replay", "cancelled", "ready"),
    ):
        with Link(URL) as link:
            start = time.monotonic()
            line = ["tarry", command, "--url", link.url, "--queue", "default", "--state", before]
            subprocess.run(line, check=True, stdout=subprocess.DEVNULL, timeout=600)
            result[f"{command}_seconds"] = time.monotonic() - start
        if link.requests:
            result[f"{command}_requests"] = 1000 * link.requests / jobs
        if app.counts()["default"].get(after) != jobs:
            raise AssertionError(f"{command} left out some jobs")
    return result


def payload():
    result = {}
    with Link(URL) as link, worker(link.url):
        kinds.steps.enqueue(0, 0).result(60)
        for suffix, size in (("", 0), ("_large", ARGUMENT)):
            for count in (100, 1000):
                before = link.bytes
                # Random, so that compression cannot hide its size.
                kinds.steps.enqueue(0, 0, count, os.urandom(size // 2).hex()).result(300)
                result[f"{count}{suffix}"] = (link.bytes - before) / MIB
    copies = (result["100_large"] - result["100"]) * MIB / ARGUMENT
    return result | {"growth": result["1000"] / result["100"], "copies": copies}


def connections(jobs=500):
    result = {}
    for threads in (8, 32):
        stopwatch.shared.clear()
        total = succeeded(app) + jobs
        with Link(URL) as link, worker(link.url, "-p4", f"-t{threads}"):
            time.sleep(1.5)  # so that all four children have started, and get jobs
            enqueue(calls(kinds.store_calls, jobs))
            drain_seconds(jobs, lambda total=total: succeeded(app) == total, limit=60)
        result[str(threads)] = link.most_connections
    return result | {"growth": result["32"] / result["8"]}


def _requests(link, action):
    """The median, because the first call also connects and prepares statements."""
    counts = []
    for _ in range(3):
        before = link.requests
        action()
        counts.append(link.requests - before)
    return statistics.median(counts)


def queues():
    counted = []
    with Link(URL) as link:
        for jobs in (1, QUEUES):
            LOADS["queues"].fill(jobs)
            with contextlib.closing(tarry.App(link.url)) as polling:
                counts = {"poll": _requests(link, polling._core.store.poll)}
            with dashboard("--url", link.url) as client:
                for name, path in PAGES.items():
                    counts[name] = _requests(link, lambda p=path: client.get(p).raise_for_status())
            counted.append(counts)
    one, many = counted
    return many | {"added": max(many[name] - one[name] for name in many)}


def main():
    counts = {function.__name__: function for function in (bulk, payload, connections, queues)}
    parser = parser_with_stores(__doc__)
    parser.add_argument("--only", nargs="+", default=list(counts), choices=list(counts))
    parser.add_argument("--jobs", type=int, default=50_000, help="how many to cancel and replay")
    args = parser.parse_args()
    for store in args.stores:
        for name in args.only:
            if name == "bulk":
                figures.record("traffic.bulk", store, bulk, args.jobs)
            elif store != "sqlite":
                figures.record(f"traffic.{name}", store, counts[name])
    rows = [
        (title, *(figures.show(f"traffic.{name}", store, form) for store in STORES))
        for name, (title, form) in ROWS.items()
    ]
    print(table(("Measured", *STORES), rows))
    figures.exit_if_failed()


if __name__ == "__main__":
    main()

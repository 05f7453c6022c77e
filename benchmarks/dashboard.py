"""Pages and lookups with a million jobs in 500 queues, and what an open page costs a drain."""

import argparse
import contextlib
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from itertools import islice
from statistics import median

import httpx

from benchmarks import busy_month, stopwatch, workloads
from benchmarks.harness import Workers, table, wait_for
from benchmarks.servers import STORES
from benchmarks.trial import trial
from tests.support.server import HOST, free_port

TOKEN = "the-benchmarks-token"
PAGES = {
    "Overview": "/",
    "Overview of 30 days, one queue": "/?minutes=43200&queue=queue7",
    "Queues": "/queues",
    "Jobs": "/jobs",
    "Jobs of a state and queue": "/jobs?state=succeeded&queue=queue7",
    "Jobs of a tag": "/jobs?tag=customer:9",
    "Jobs of a day": "/jobs?since=15d&until=14d",
    "A search that finds nothing": "/jobs?q=absent",
    "A failed job": "/jobs/{failed}",
    "A waiting job": "/jobs/{waiting}",
    "A batch's failed members": "/batches/{batch}?state=failed",
    "Tasks": "/tasks",
    "Tasks of 30 days": "/tasks?minutes=43200",
    "One task": "/tasks/shop.task7?minutes=10080",
    "Failures": "/failures",
    "Jobs that wait to retry": "/failures?state=scheduled",
    "Schedules": "/schedules",
    "One schedule": "/schedules/hourly-0",
    "Workers": "/workers",
    "Limits": "/limits",
    "One limit": "/limits/{limit}",
    "Guards": "/guards",
    "Cache": "/cache",
    "Alerts": "/alerts",
    "Metrics": "/metrics",
}
LOOKUPS = {
    "A tag of 95 jobs": {"tag": "customer:9"},
    "That tag, and failed": {"tag": "customer:9", "state": "failed"},
    "A tag of 48,000 jobs": {"tag": "tagged"},
    "That tag, and failed, which 1 in 200 is": {"tag": "tagged", "state": "failed"},
    "A day, two weeks ago": {"since": 15, "until": 14},
    "A tag and that day": {"tag": "customer:9", "since": 15, "until": 14},
    "A state and that day": {"state": "succeeded", "since": 15, "until": 14},
    "A time with no job": {"since": 40, "until": 39},
}


@contextlib.contextmanager
def dashboard(option="--app", value="benchmarks.workloads:app"):
    os.environ["TARRY_TOKEN"], port = TOKEN, free_port()
    command = ["tarry", "dashboard", option, value, "--port", str(port)]
    headers = {"Authorization": f"Bearer {TOKEN}"}
    client = httpx.Client(
        base_url=f"http://{HOST}:{port}", headers=headers, timeout=60, trust_env=False
    )

    def answers():
        with contextlib.suppress(httpx.ConnectError):
            return client.get("/").is_success

    with Workers([command]), client:
        wait_for(answers, 0.1, 120)
        yield client


def timed(client, path):
    start = time.monotonic()
    client.get(path).raise_for_status()
    return time.monotonic() - start


def _furnish(app):
    """Return the size of the history. It also adds 50 schedules and 2,000 cached values."""
    for number in range(50):
        app.schedules.add(f"hourly-{number}", workloads.plain.prepare(0), cron=f"{number} * * * *")
    for number in range(2000):
        app.cache.set(f"doctor:{number}", number, ttl=3600)
    return busy_month.fill_history(app)


def _lookup_time(app, filters):
    """Until the first 50 jobs are there."""
    now, start = datetime.now(UTC), time.monotonic()
    times = {name: now - timedelta(filters[name]) for name in ("since", "until") if name in filters}
    list(islice(app.jobs(**filters | times), 50))
    return time.monotonic() - start


def _key_time(app):
    start = time.monotonic()
    app.job(key="order:17").status()
    return time.monotonic() - start


def page_times(jobs):
    app = workloads.app
    busy_month.fill_jobs(app, jobs)
    batch = app.batch(workloads.plain.prepare(n) for n in range(1000))
    held = app.enqueue_many(workloads.limited.prepare(n, f"t{n % 100}", 0) for n in range(1000))
    workloads.plain.using(key="order:17").enqueue(17)
    names = {"failed": next(app.jobs(state="failed")).id, "waiting": held[-1].id, "batch": batch.id}
    names["limit"] = f"{workloads.limited.name}:concurrency"
    found = {"history": _furnish(app)}
    app._core.store.purge(1, 10 * jobs)  # it merges the counts of each queue, as workers would
    found["lookups"] = [
        *(median(_lookup_time(app, filters) for _ in range(5)) for filters in LOOKUPS.values()),
        median(_key_time(app) for _ in range(5)),
    ]
    app.close()
    with dashboard() as client:
        paths = [path.format(**names) for path in PAGES.values()]
        return found | {"pages": [median(timed(client, path) for _ in range(5)) for path in paths]}


@contextlib.contextmanager
def watching(client):
    """Act as a browser tab on the overview, which refreshes as often as the page's script does."""
    closed = threading.Event()

    def watch():
        while not closed.wait(max(2, min(40 * timed(client, "/"), 20))):
            pass

    tab = threading.Thread(target=watch)
    tab.start()
    try:
        yield
    finally:
        closed.set()
        tab.join()


def slowdown(jobs, rounds):
    """For each round, a drain's time with the dashboard open, divided by its time without."""
    ratios = []
    _furnish(workloads.app)
    with dashboard() as client:
        for number in range(rounds):
            seconds = {}
            for needs_hooks in (True, False) if number % 2 else (False, True):
                stopwatch.shared.clear()
                workloads.enqueue(workloads.plain, jobs)
                with watching(client) if needs_hooks else contextlib.nullcontext():
                    seconds[needs_hooks] = workloads.drain(jobs, "--no-cron")
            ratios.append(seconds[True] / seconds[False])
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", default=STORES, choices=STORES)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="stored; at least 1,000")
    parser.add_argument("--drain", type=int, default=50_000, help="jobs in each drain")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of drains, or 0")
    args = parser.parse_args()
    times = [trial(page_times, store, args.jobs) for store in args.stores]
    for title, part, names in (
        ("Page", "pages", PAGES),
        ("Lookup", "lookups", [*LOOKUPS, "A key"]),
    ):
        rows = [
            (name, *(f"{1000 * seconds:.0f}" for seconds in by_store))
            for name, *by_store in zip(names, *(found[part] for found in times), strict=True)
        ]
        print(
            table((f"{title} with {args.jobs:,} jobs, median ms", *args.stores), rows), end="\n\n"
        )
    print(f"The history takes {times[0]['history'] / 2**20:.0f} MiB.", end="\n\n")
    if not args.rounds:
        return
    ratios = {store: trial(slowdown, store, args.drain, args.rounds) for store in args.stores}
    rows = [
        (store, f"{median(r) - 1:+.1%}", f"{min(r) - 1:+.1%} to {max(r) - 1:+.1%}")
        for store, r in ratios.items()
    ]
    print(table(("Store", "A drain's time with the overview open", "Range"), rows))


if __name__ == "__main__":
    main()

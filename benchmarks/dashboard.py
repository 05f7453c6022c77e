"""Every page with a million jobs stored, and what an open dashboard costs a drain."""

import argparse
import contextlib
import os
import statistics
import threading
import time

import httpx

from benchmarks import stopwatch, workloads
from benchmarks.filling import fill
from benchmarks.harness import Workers, table, wait_for
from benchmarks.servers import STORES
from benchmarks.trial import trial
from tarry._core.ids import new_id
from tarry._jobs.model import activity
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._stores.contract import JobRow, State
from tests.support.server import HOST, free_port

TOKEN = "the-benchmarks-token"
PAGES = {
    "Overview": "/",
    "Queues": "/queues",
    "Jobs": "/jobs",
    "Jobs of a state and queue": "/jobs?state=succeeded&queue=mail",
    "Jobs, far back": "/jobs?before={middle}",
    "A search that finds nothing": "/jobs?q=absent",
    "One job": "/jobs/{failed}",
    "Failures": "/failures",
    "Schedules": "/schedules",
    "One schedule": "/schedules/hourly-0",
    "Workers": "/workers",
    "Guards": "/guards",
    "Cache": "/cache",
    "Alerts": "/alerts",
    "Metrics": "/metrics",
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


def _failed(number, now):
    """With 15 attempts, each with a traceback of 1.5 kB."""
    message = f"no answer for invoice {number}"
    errors = [
        Failure(f"Error{number % 5}", message, "  File ...\n" * 140, n, now) for n in range(15)
    ]
    row = JobRow(
        new_id(),
        "history.settle",
        "billing",
        0,
        None,
        now,
        b'{"args":{}}',
        State.FAILED,
        now + 86400,
    )
    row.metadata, row.started_at, row.finished_at = JobMetadata(errors=errors).dump(), now, now
    return row


def _furnish(app):
    """An hour of charts, 50 schedules and a cached function with 2,000 entries."""
    store = app._core.store
    now, busy = store.now(), b'{"default":[900,3,0.2],"exports":[40,0,2.5],"mail":[300,1,0.1]}'
    starts = range(int(now) // 10 * 10 - activity.KEPT_FOR, int(now), activity.BUCKET)
    store.transact(lambda tx: [tx.put(f"activity/{at:012d}", busy) for at in starts])
    for number in range(50):
        app.schedules.add(f"hourly-{number}", workloads.plain.prepare(0), cron=f"{number} * * * *")
    for number in range(2000):
        app.cache.set(f"doctor:{number}", number, ttl=3600)


def page_times(jobs):
    """Of the jobs, 89.5% have succeeded, 5% are scheduled, 5% are ready and 0.5% have failed."""
    app, store = workloads.app, workloads.app._core.store
    fill(app, finished=jobs // 2)
    middle = new_id()
    fill(app, finished=jobs * 395 // 1000, scheduled=jobs // 20)
    workloads.enqueue(workloads.plain, jobs // 20)
    for first in range(0, jobs // 200, 100):
        rows = [_failed(first + n, store.now()) for n in range(min(100, jobs // 200 - first))]
        store.transact(lambda tx, rows=rows: [tx.add(row) for row in rows])
    _furnish(app)
    app.close()
    with dashboard() as client:
        paths = [path.format(middle=middle, failed=rows[0].id) for path in PAGES.values()]
        return [statistics.median(timed(client, path) for _ in range(5)) for path in paths]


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
    parser.add_argument("--jobs", type=int, default=1_000_000, help="stored; at least 200")
    parser.add_argument("--drain", type=int, default=50_000, help="jobs in each drain")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of drains")
    args = parser.parse_args()
    times = [trial(page_times, store, args.jobs) for store in args.stores]
    rows = [
        (page, *(f"{1000 * seconds:.0f}" for seconds in by_store))
        for page, *by_store in zip(PAGES, *times, strict=True)
    ]
    print(table((f"Page with {args.jobs:,} jobs, median ms", *args.stores), rows), end="\n\n")
    ratios = {store: trial(slowdown, store, args.drain, args.rounds) for store in args.stores}
    rows = [
        (store, f"{statistics.median(r) - 1:+.1%}", f"{min(r) - 1:+.1%} to {max(r) - 1:+.1%}")
        for store, r in ratios.items()
    ]
    print(table(("Store", "A drain's time with the overview open", "Range"), rows))


if __name__ == "__main__":
    main()

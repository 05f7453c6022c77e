"""Draining, counting and listing with a million finished and a million scheduled jobs stored."""

import itertools
import statistics
import time

from benchmarks.filling import fill
from benchmarks.harness import table
from benchmarks.servers import chosen_stores
from benchmarks.trial import trial
from benchmarks.workloads import app, drain, enqueue, forget, plain

STORED = 1_000_000
JOBS = 40_000
FILTERS = [{}, {"state": "succeeded"}, {"state": "failed"}, {"queue": "mail"}, {"owner": "nobody"}]


def rate():
    forget()
    enqueue(plain, JOBS)
    return JOBS / drain(JOBS)


def milliseconds(function):
    start = time.monotonic()
    function()
    return 1000 * (time.monotonic() - start)


def measure():
    empty = statistics.median(rate() for _ in range(3))
    fill(app, finished=STORED - 3 * JOBS, scheduled=STORED)
    # From here on the store is at max_finished, so it prunes as it drains.
    full = statistics.median(rate() for _ in range(3))
    pages = [milliseconds(lambda f=f: list(itertools.islice(app.jobs(**f), 50))) for f in FILTERS]
    return empty, full, milliseconds(app.counts), max(pages)


def main():
    rows = []
    for store in chosen_stores(__doc__):
        empty, full, counts, page = trial(measure, store)
        rates = f"{empty:,.0f}", f"{full:,.0f}", f"{full / empty:.0%}"
        rows.append((store, *rates, f"{counts:.1f}", f"{page:.1f}"))
    header = ("Store", "Empty, jobs/s", "Full", "Kept", "`counts()`, ms", "Slowest page, ms")
    print(table(header, rows))


if __name__ == "__main__":
    main()

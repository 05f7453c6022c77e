"""Draining, counting and listing with a million finished and a million scheduled jobs stored."""

import itertools
import os
import statistics
import time

from benchmarks import stopwatch
from benchmarks.filling import fill
from benchmarks.harness import table
from benchmarks.servers import chosen_stores
from benchmarks.trial import trial
from benchmarks.workloads import app, drain, enqueue, plain

STORED = 1_000_000
JOBS = 40_000
FILTERS = [{}, {"state": "succeeded"}, {"state": "failed"}, {"queue": "mail"}, {"owner": "nobody"}]


def rate():
    stopwatch.shared.clear()
    enqueue(plain, JOBS)
    return JOBS / drain(JOBS)


def milliseconds(function):
    start = time.monotonic()
    function()
    return 1000 * (time.monotonic() - start)


def measure():
    empty = statistics.median(rate() for _ in range(3))
    fill(app, finished=STORED - 3 * JOBS, scheduled=STORED)
    # The store is at the default max_finished, so it prunes as it drains unless that is raised.
    pruning = statistics.median(rate() for _ in range(3))
    os.environ["BENCH_NO_PRUNING"] = "1"
    full = statistics.median(rate() for _ in range(3))
    pages = [milliseconds(lambda f=f: list(itertools.islice(app.jobs(**f), 50))) for f in FILTERS]
    return empty, full, pruning, milliseconds(app.counts), max(pages)


def main():
    rows = []
    for store in chosen_stores(__doc__):
        empty, full, pruning, counts, page = trial(measure, store)
        rates = f"{empty:,.0f}", f"{full / empty:.0%}", f"{pruning / empty:.0%}"
        rows.append((store, *rates, f"{counts:.1f}", f"{page:.1f}"))
    header = ("Store", "Empty, jobs/s", "Kept when full", "And pruning")
    print(table((*header, "`counts()`, ms", "Slowest page, ms"), rows))


if __name__ == "__main__":
    main()

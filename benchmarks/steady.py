"""A steady load on PostgreSQL with pruning, to show whether dead rows slow it down."""

import argparse
import statistics
import time

import psycopg

from benchmarks import stopwatch, workloads
from benchmarks.harness import table, wait_for
from benchmarks.trial import trial
from benchmarks.workloads import app, worker

RATE = 2000
AT_ONCE = 100
BURST = 20_000
SIZE = "SELECT pg_total_relation_size('tarry_jobs') / 2^20"


@app.task(name="brief", keep=30)
def brief(number: int) -> None:
    stopwatch.mark(number)


def _load(seconds):
    """The waits of jobs that arrive at RATE."""
    stopwatch.shared.clear()
    start, asked = time.monotonic(), {}
    for first in range(0, RATE * seconds, AT_ONCE):
        time.sleep(max(start + first / RATE - time.monotonic(), 0))
        asked[first] = time.monotonic()
        app.enqueue_many([brief.prepare(first + n) for n in range(AT_ONCE)])
    wait_for(workloads.settled)
    return [stopwatch.shared.starts[first] - at for first, at in asked.items()]


def _burst():
    stopwatch.shared.clear()
    app.queue("default").pause()
    workloads.enqueue(brief, BURST)
    app.queue("default").resume()
    return BURST / workloads.drain_seconds(BURST, workloads.settled)


def measure(minutes):
    rows = []
    with worker(module=__name__), psycopg.connect(stopwatch.URL, autocommit=True) as db:
        workloads.wait_until_serving(0)
        for minute in [*range(1, minutes + 1), "One more, with a snapshot held"]:
            if isinstance(minute, str):
                db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            waits = statistics.quantiles(_load(58), n=100)
            size = db.execute(SIZE).fetchone()[0]
            figures = f"{1000 * waits[49]:.1f}", f"{1000 * waits[98]:.0f}", f"{_burst():,.0f}"
            rows.append((minute, *figures, f"{size:.0f}"))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    rows = trial(measure, "postgres", parser.parse_args().minutes)
    print(table(("Minute", "Wait p50, ms", "p99", "Burst, jobs/s", "Table and indexes, MiB"), rows))


if __name__ == "__main__":
    main()

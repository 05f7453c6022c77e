"""What batches and limits cost, to the jobs that use them and to those that don't."""

import os
import statistics

from benchmarks import stopwatch, workloads
from benchmarks.harness import table
from benchmarks.servers import chosen_stores
from benchmarks.trial import trial
from benchmarks.workloads import app, drain, enqueue, plain, worker

JOBS = 100_000


def plain_rate(jobs, features=True):
    os.environ["BENCH_WITHOUT_FEATURES"] = "" if features else "1"
    enqueue(plain, jobs)
    return jobs / drain(jobs)


def batch_rate(jobs):
    app.batch([plain.prepare(number) for number in range(jobs)], then=plain.prepare(jobs))
    return jobs / drain(jobs + 1)


def held():
    """Another tenant's longest wait, and the worker's CPU use, while many jobs are blocked."""
    enqueue(workloads.limited, JOBS, "north", 60)
    with worker() as workers:
        workloads.wait_until_serving(JOBS)
        stopwatch.shared.clear()
        waits = workloads.waits(workloads.limited, range(1, 41), "south", 0, gap=0.05)
        return waits[-1], workloads.cpu_share(workers, 5)


def main():
    rows = []
    for store in chosen_stores(__doc__):
        rate, small, large = (
            trial(plain_rate, store, JOBS),
            trial(batch_rate, store, JOBS // 10),
            trial(batch_rate, store, JOBS),
        )
        wait, cpu = trial(held, store)
        times = f"{JOBS / 10 / small:.1f} s", f"{JOBS / large:.1f} s", f"{large / rate:.0%}"
        rows.append((store, *times, f"{1000 * wait:.0f} ms", f"{cpu:.1%}"))
    header = ("Store", "Batch of 10,000", "Of 100,000", "Of the plain rate")
    print(table((*header, "Another tenant's longest wait", "Worker CPU meanwhile"), rows))

    ratios = sorted(
        trial(plain_rate, "sqlite", JOBS) / trial(plain_rate, "sqlite", JOBS, False)
        for _ in range(5)
    )
    print(
        f"\nPlain jobs on SQLite drain at {statistics.median(ratios):.0%} of their rate in an app "
        f"with every feature taken out (five pairs, {ratios[0]:.0%} to {ratios[-1]:.0%})."
    )


if __name__ == "__main__":
    main()

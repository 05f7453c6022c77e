"""What features cost to the jobs that don't use them."""

import os
import statistics

from benchmarks import stopwatch, workloads
from benchmarks.harness import table
from benchmarks.servers import chosen_stores
from benchmarks.trial import trial
from benchmarks.workloads import drain, enqueue, plain, worker

JOBS = 100_000


def plain_rate(jobs, features=True):
    os.environ["BENCH_WITHOUT_FEATURES"] = "" if features else "1"
    enqueue(plain, jobs)
    return jobs / drain(jobs)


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
        wait, cpu = trial(held, store)
        rows.append((store, f"{1000 * wait:.0f} ms", f"{cpu:.1%}"))
    print(table(("Store", "Another tenant's longest wait", "Worker CPU meanwhile"), rows))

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

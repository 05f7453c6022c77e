"""Jobs that wait or compute, and how time and memory grow with the backlog and the payload."""

import multiprocessing
import time

from benchmarks import stopwatch, workloads
from benchmarks.harness import drain_seconds, table, wait_for
from benchmarks.servers import chosen_stores
from benchmarks.trial import trial
from benchmarks.workloads import drain, enqueue, worker

SLOTS = 100


def waiting(task):
    enqueue(getattr(workloads, task), 10_000, 0.05)
    return 10_000 * 0.05 / SLOTS / drain(10_000, "-p", 2, "-t", SLOTS // 2)


def computing(jobs=240, rounds=300_000):
    with multiprocessing.Pool(2) as pool:
        start = time.monotonic()
        pool.map(workloads.burn, [rounds] * jobs, chunksize=1)
        bare = time.monotonic() - start
    enqueue(workloads.compute, jobs, rounds)
    return bare / drain(jobs, "-p", 2)


def mixed(jobs=300):
    with worker():
        workloads.wait_until_serving(jobs)
        waits = []
        for part in range(10):  # ten of the sixteen slots fill up with long jobs meanwhile
            workloads.sleep.enqueue(jobs + 1 + part, 30)
            waits += workloads.waits(workloads.plain, range(part, jobs, 10))
    return sorted(waits)[jobs * 99 // 100]


def growth(jobs, size):
    enqueue(workloads.plain, jobs, "x" * size)
    with worker() as workers:
        peak = [0]

        def nearly_done():
            peak[0] = max(peak[0], workers.memory())
            return stopwatch.shared.counts[jobs - 200]

        wait_for(nearly_done, 0.05)
        return drain_seconds(jobs, workloads.settled), peak[0]


def main():
    stores = chosen_stores(__doc__)
    rows = [
        (
            store,
            f"{trial(waiting, store, 'sleep'):.0%}",
            f"{trial(waiting, store, 'asleep'):.0%}",
            f"{trial(computing, store):.0%}",
            f"{1000 * trial(mixed, store):.0f}",
        )
        for store in stores
    ]
    header = ("Store", "50 ms waits, sync", "Async", "CPU-bound", "p99 wait beside 30 s jobs, ms")
    print(table(header, rows), end="\n\n")
    cases = [(10_000, 0), (100_000, 0), (10_000, 1000), (10_000, 10_000)]
    rows = [
        (store, *("{:.2f} s, {:.0f} MiB".format(*trial(growth, store, *case)) for case in cases))
        for store in stores
    ]
    print(table(("Store", "10,000 jobs", "100,000 jobs", "10,000 of 1 kB", "Of 10 kB"), rows))


if __name__ == "__main__":
    main()

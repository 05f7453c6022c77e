"""What a worker costs: when idle, for each job, and in memory over a million jobs."""

import os
import sys

import psutil

from benchmarks import stopwatch, workloads
from benchmarks.harness import drain_seconds, table, wait_for
from benchmarks.servers import chosen_stores
from benchmarks.trial import trial
from benchmarks.workloads import app, enqueue, plain, worker

JOBS = 50_000
OPERATIONS = (
    "poll",
    "claim_many",
    "fronts",
    "finish",
    "transact",
    "read",
    "scan",
    "purge",
    "now",
    "count",
    "get",
)
_REQUEST_COUNT = stopwatch.CAPACITY - 1


def _counted(method):
    def call(*args, **kwargs):
        stopwatch.shared.starts[_REQUEST_COUNT] += 1
        return method(*args, **kwargs)

    return call


if __name__ != "__main__" and "worker" in sys.argv:
    for name in OPERATIONS:
        setattr(app._core.store, name, _counted(getattr(app._core.store, name)))


def _server_cpu():
    """The server is the other child of the process that started this one."""
    ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    family = psutil.Process().parent().children(recursive=True)
    return sum(sum(process.cpu_times()[:4]) for process in family if process.pid not in ours)


def per_job():
    app.queue("default").pause()
    enqueue(plain, JOBS)
    with worker(module=__name__) as workers:
        plain.using(queue="first").enqueue(JOBS).result(60)
        workloads.cpu_share(workers, 3)
        idle = workloads.cpu_share(workers, 10)

        def used():
            return stopwatch.shared.starts[_REQUEST_COUNT], workers.cpu(), _server_cpu()

        before = used()
        app.queue("default").resume()
        drain_seconds(JOBS, workloads.settled)
        return idle, *((b - a) / JOBS for a, b in zip(before, used(), strict=True))


def memory(total=1_000_000):
    # Jobs reuse the stopwatch's slots. Otherwise its memory would count as the worker's growth.
    for mark in range(total // 200):
        app.enqueue_many([plain.prepare(mark)] * 200)
    with worker() as workers:
        sizes = []
        for number in (total // 10, total // 2, total - 1):
            wait_for(lambda number=number: stopwatch.shared.counts[number // 200], 0.1)
            sizes.append(workers.memory())
        return sizes


def main():
    rows = []
    for store in chosen_stores(__doc__):
        idle, requests, ours, theirs = trial(per_job, store)
        served = (f"{1e6 * theirs:.0f}", f"{1 / theirs:,.0f}") if theirs else ("-", "-")
        rows.append((store, f"{idle:.1%}", f"{1000 * requests:.1f}", f"{1e6 * ours:.0f}", *served))
    header = ("Store", "Idle, of a core", "Requests per 1,000 jobs", "Worker CPU, µs a job")
    print(table((*header, "Server CPU, µs a job", "Estimate: jobs/s per server core"), rows))
    print(
        "\nA worker with two children on SQLite holds {:.0f} MiB after 100,000 jobs, {:.0f} MiB "
        "after 500,000 and {:.0f} MiB after 1,000,000.".format(*trial(memory, "sqlite"))
    )


if __name__ == "__main__":
    main()

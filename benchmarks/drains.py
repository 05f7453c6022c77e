"""The loads: backlogs of jobs that use one feature each, and how fast a worker drains them."""

import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import kinds, stopwatch
from benchmarks.harness import Workers, succeeded, wait_for
from benchmarks.kinds import app, calls, enqueue, plain
from benchmarks.link import Link

QUEUES = 500


class Load(NamedTuple):
    title: str
    guess: int  # jobs a second, for the size of the first backlog
    fill: Callable[[int], object]
    flags: tuple[str, ...] = ()


def _jobs_of(task):
    return lambda jobs: enqueue(calls(task, jobs))


def _batch(jobs):
    *members, callback = calls(plain, jobs)
    app.batch(members, then=callback)


def _chain(jobs):
    app.chain(*calls(plain, jobs))


def _many_queues(jobs):
    tasks = [plain.using(queue=f"queue{number}") for number in range(QUEUES)]
    enqueue([tasks[number % QUEUES].prepare(number, 0) for number in range(jobs)])


def _beside_timeout(jobs):
    enqueue([kinds.outlast.prepare(0, jobs - 1), *calls(plain, jobs)[1:]])


LOADS = {
    "plain": Load("Plain", 50_000, _jobs_of(plain)),
    "progress": Load("Progress", 30_000, _jobs_of(kinds.progress)),
    "unique": Load("Unique", 20_000, _jobs_of(kinds.unique)),
    "rate": Load("Rate", 20_000, _jobs_of(kinds.rate)),
    "keyed_limit": Load("Keyed limit", 10_000, _jobs_of(kinds.keyed_limit)),
    "hot_limit": Load("Hot limit", 5000, _jobs_of(kinds.hot_limit)),
    "timeout": Load("Timeout", 15_000, _jobs_of(kinds.timeout)),
    "steps": Load("Five steps", 1500, _jobs_of(kinds.steps)),
    "steps_100": Load("Five steps, 100 slots", 2500, _jobs_of(kinds.steps), ("-p2", "-t50")),
    "batch": Load("Batch", 30_000, _batch),
    "chain": Load("Chain", 500, _chain),
    "queues": Load(f"{QUEUES} queues", 20_000, _many_queues),
    "beside_timeout": Load("Plain, beside a long timed job", 40_000, _beside_timeout),
}


def worker(url, *flags):
    return Workers(
        [["env", f"BENCH_URL={url}", "tarry", "worker", f"{kinds.__name__}:app", *flags]]
    )


def _drain(load, jobs, limit, link):
    """From the first job's start until every outcome is stored, or for `limit` seconds."""
    watch = stopwatch.shared
    watch.clear()
    earlier = succeeded(app)
    load.fill(jobs)
    with worker(link.url, *load.flags) as workers:
        wait_for(lambda: watch.pending(jobs) < jobs, 0.005, limit=60)
        requests, start = link.requests, watch.first_start(jobs)

        def is_over():
            if time.monotonic() > start + limit:
                return succeeded(app) > earlier
            # The store is not asked until every job has started, so as not to slow it.
            return not watch.pending(jobs) and succeeded(app) == earlier + jobs

        wait_for(is_over, 0.01, limit + 60)
        done = succeeded(app) - earlier
        seconds, requests = time.monotonic() - start, link.requests - requests
        memory = {"pss": workers.pss(), "processes": len(workers.processes())}
    if max(watch.counts[:jobs]) > 1:
        raise AssertionError("a job ran more than once")
    return {"rate": done / seconds, "seconds": seconds, "requests": requests / done, **memory}


def drain(name, seconds, delay=None):
    """The figures of a load. Its backlog grows until a drain takes half of `seconds` or more."""
    load = LOADS[name]
    rate = load.guess / (1 + (delay or 0) / 4)
    with Link(stopwatch.URL, delay) as link:
        while True:
            figures = _drain(load, max(int(rate * seconds), 10), seconds, link)
            if figures["seconds"] >= seconds / 2:
                return figures
            rate = figures["rate"]

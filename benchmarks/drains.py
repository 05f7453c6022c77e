"""The loads: backlogs of jobs that use one feature each, and how fast a worker drains them."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import kinds, stopwatch
from benchmarks.harness import Workers, drain_seconds, succeeded, wait_for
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
    "plain": Load("Plain", 30_000, _jobs_of(plain)),
    "progress": Load("Progress", 10_000, _jobs_of(kinds.progress)),
    "unique": Load("Unique", 10_000, _jobs_of(kinds.unique)),
    "rate": Load("Rate", 10_000, _jobs_of(kinds.rate)),
    "keyed_limit": Load("Keyed limit", 3000, _jobs_of(kinds.keyed_limit)),
    "hot_limit": Load("Hot limit", 1000, _jobs_of(kinds.hot_limit)),
    "timeout": Load("Timeout", 2000, _jobs_of(kinds.timeout)),
    "steps": Load("Five steps", 400, _jobs_of(kinds.steps)),
    "steps_100": Load("Five steps, 100 slots", 800, _jobs_of(kinds.steps), ("-p2", "-t50")),
    "batch": Load("Batch", 10_000, _batch),
    "chain": Load("Chain", 100, _chain),
    "queues": Load(f"{QUEUES} queues", 10_000, _many_queues),
    "beside_timeout": Load("Plain, beside a long timed job", 20_000, _beside_timeout),
}


def worker(url, *flags):
    return Workers(
        [["env", f"BENCH_URL={url}", "tarry", "worker", f"{kinds.__name__}:app", *flags]]
    )


def _drain(load, jobs, link):
    stopwatch.shared.clear()
    expected = succeeded(app) + jobs
    load.fill(jobs)
    with worker(link.url, *load.flags) as workers:
        wait_for(lambda: stopwatch.shared.pending(jobs) < jobs, 0.002, limit=60)
        before = link.requests
        seconds = drain_seconds(jobs, lambda: succeeded(app) == expected, limit=60)
        requests = (link.requests - before) / jobs
        memory = {"pss": workers.pss(), "processes": len(workers.processes())}
    return {"rate": jobs / seconds, "seconds": seconds, "requests": requests, **memory}


def drain(name, seconds, delay=None):
    """The figures of a load. Its backlog grows until a drain takes half of `seconds` or more."""
    load = LOADS[name]
    rate = load.guess / (1 + (delay or 0))
    with Link(stopwatch.URL, delay) as link:
        while True:
            figures = _drain(load, max(int(rate * seconds), 10), link)
            if figures["seconds"] >= seconds / 2:
                return figures
            rate = figures["rate"]

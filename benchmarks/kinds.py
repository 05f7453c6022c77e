"""One task for each feature. Apart from using that feature, its jobs do nothing."""

import time

import tarry
from benchmarks import stopwatch
from benchmarks.stopwatch import URL, mark

TENANTS = 100
OPTIONS = {
    "plain": {},
    "unique": {"unique": True},
    "rate": {"rate": tarry.Rate(10_000, 0.1)},
    "keyed_limit": {"concurrency": tarry.Limit(2, per="tenant")},
    "hot_limit": {"concurrency": 16},
    "timeout": {"timeout": 60},
}


def empty_task(app, name):
    def job(number: int, tenant: int) -> None:
        mark(number)

    return app.task(name=name, **OPTIONS[name])(job)


app = tarry.App(URL)
plain, unique, rate, keyed_limit, hot_limit, timeout = (empty_task(app, name) for name in OPTIONS)


@app.task(timeout=600)
def outlast(number: int, last: int) -> None:
    mark(number)
    while not stopwatch.shared.counts[last]:
        time.sleep(0.01)


@app.task
def progress(number: int, tenant: int) -> None:
    mark(number)
    tarry.current().progress(1, 2)


def increment(value: int) -> int:
    return value + 1


@app.task
def steps(number: int, tenant: int, count: int = 5, padding: str = "") -> None:
    mark(number)
    for step in range(count):
        tarry.current().step(f"s{step}", increment, step)


@app.task
def store_calls(number: int, tenant: int) -> None:
    """A step goes through the supervisor, but the cache uses the connections of this process."""
    mark(number)
    tarry.current().step("first", increment, 0)
    for key in range(3):
        app.cache.set(f"{number}-{key}", key, ttl=60)


def calls(task, jobs):
    return [task.prepare(number, number % TENANTS) for number in range(jobs)]


def enqueue(prepared):
    for first in range(0, len(prepared), 1000):
        app.enqueue_many(prepared[first : first + 1000])

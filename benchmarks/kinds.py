"""One task for each feature. Apart from using that feature, its jobs do nothing."""

import time

import tarry
from benchmarks import stopwatch
from benchmarks.stopwatch import URL, mark

TENANTS = 100

app = tarry.App(URL)


def _empty_task(name, **options):
    def job(number: int, tenant: int) -> None:
        mark(number)

    return app.task(name=name, **options)(job)


plain = _empty_task("plain")
unique = _empty_task("unique", unique=True)
rate = _empty_task("rate", rate=tarry.Rate(10_000, 0.1))
keyed_limit = _empty_task("keyed_limit", concurrency=tarry.Limit(2, per="tenant"))
hot_limit = _empty_task("hot_limit", concurrency=16)


@app.task(timeout=60)
def timeout(number: int, tenant: int) -> None:
    mark(number)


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


def calls(task, jobs):
    return [task.prepare(number, number % TENANTS) for number in range(jobs)]


def enqueue(prepared):
    for first in range(0, len(prepared), 1000):
        app.enqueue_many(prepared[first : first + 1000])

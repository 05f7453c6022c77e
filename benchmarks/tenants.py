"""Tasks that share workers: fair, ordered and bulk ones, and two with one limit."""

import random
import time

import tarry
from benchmarks import stopwatch
from benchmarks.kinds import app
from benchmarks.stopwatch import mark

SECONDS = 0.05  # of a job that waits
INVERSIONS = stopwatch.CAPACITY - 1  # where they are counted
ORDERED_KEYS = 1000
_one_limit = tarry.Limit(16, name="shared")


@app.task(fair="tenant")
def fair(number: int, tenant: int) -> None:
    mark(number)


@app.task(fair=tarry.Fair("tenant", weight=lambda tenant: 3 if tenant == "heavy" else 1))
def slow(number: int, tenant: str) -> None:
    mark(number)
    time.sleep(SECONDS)


@app.task(ordered="tenant")
def ordered(number: int, tenant: int) -> None:
    mark(number)


@app.task(ordered="tenant", backoff=0.01)
def flaky(number: int, tenant: int) -> None:
    """The job before it must have run, and the one after it must not have."""
    counts = stopwatch.shared.counts
    if counts[number + ORDERED_KEYS] or (
        number >= ORDERED_KEYS and not counts[number - ORDERED_KEYS]
    ):
        counts[INVERSIONS] = min(counts[INVERSIONS] + 1, 255)
    if random.random() < 0.02:
        raise tarry.Retry
    mark(number)


@app.bulk(size=500, wait=0.5)
def bulk(numbers: list[int]) -> None:
    for number in numbers:
        mark(number)
    stopwatch.shared.starts[stopwatch.CAPACITY - 2 - numbers[0]] = len(numbers)


def _limited(name):
    def job(number: int, tenant: int) -> None:
        mark(number)

    return app.task(name=name, concurrency=_one_limit)(job)


shared = [_limited("first"), _limited("second")]


@app.task(concurrency=_one_limit)
def held(number: int) -> None:
    mark(number)
    time.sleep(600)

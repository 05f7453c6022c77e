"""The tasks of the benchmarks that have no peer, and ways to run them."""

import asyncio
import os
import time

import tarry
from benchmarks import stopwatch
from benchmarks.harness import Workers, drain_seconds, wait_for
from benchmarks.stopwatch import URL, mark

app = tarry.App(URL, **({"max_finished": 10**7} if os.environ.get("BENCH_NO_PRUNING") else {}))


@app.task
def plain(number: int, padding: str = "") -> None:
    mark(number)


@app.task
def sleep(number: int, seconds: float) -> None:
    mark(number)
    time.sleep(seconds)


@app.task
async def asleep(number: int, seconds: float) -> None:
    mark(number)
    await asyncio.sleep(seconds)


def burn(rounds):
    return sum(n * n for n in range(rounds))


@app.task
def compute(number: int, rounds: int) -> None:
    mark(number)
    burn(rounds)


@app.task(concurrency=tarry.Limit(1, per="tenant"))
def limited(number: int, tenant: str, seconds: float) -> None:
    mark(number)
    time.sleep(seconds)


# After the tasks, because a task's options need their features.
if os.environ.get("BENCH_WITHOUT_FEATURES"):
    app._engine.features.clear()


def worker(*flags, module=__name__):
    return Workers([["tarry", "worker", f"{module}:app", *map(str, flags)]])


def enqueue(task, total, *args, first=0):
    for start in range(first, total, 1000):
        app.enqueue_many([task.prepare(n, *args) for n in range(start, min(start + 1000, total))])


def settled():
    return not any("ready" in queue or "running" in queue for queue in app.counts().values())


def drain(total, *flags):
    """Seconds until the jobs that were enqueued have their outcomes stored."""
    with worker(*flags):
        return drain_seconds(total, settled)


def wait_until_serving(number):
    plain.enqueue(number)
    wait_for(lambda: stopwatch.shared.counts[number])
    time.sleep(1)  # for the other child


def waits(task, numbers, *args, gap=0.01):
    """Enqueue jobs one by one, and return the sorted seconds until each started."""
    asked = {}
    for number in numbers:
        asked[number] = time.monotonic()
        task.enqueue(number, *args)
        time.sleep(gap)
    wait_for(lambda: all(stopwatch.shared.counts[number] for number in asked))
    return sorted(stopwatch.shared.starts[number] - at for number, at in asked.items())


def cpu_share(workers, seconds):
    """The share of a core that the workers use over the coming seconds."""
    before = workers.cpu()
    time.sleep(seconds)
    return (workers.cpu() - before) / seconds

"""The workflows of the benchmark `durable`, on a worker with default settings."""

import tarry
from benchmarks.harness import succeeded
from benchmarks.kinds import increment
from benchmarks.stopwatch import URL, mark

app = tarry.App(URL)
WORKERS = [["tarry", "worker", f"{__name__}:app"]]


@app.task
def child(value: int) -> int:
    return value + 1


@app.task
def order(number: int) -> int:
    run = tarry.current()
    value = run.step("first", begin, number) + run.receive("go", type=int)
    values = run.gather("children", [child.prepare(value + n) for n in range(3)])
    return run.step("last", increment, sum(values))


def begin(number: int) -> int:
    mark(number)
    return number


@app.task
def listener(number: int, timeout: float | None = None) -> None:
    tarry.current().receive("go", timeout=timeout)
    mark(number)


@app.task
def sleeper() -> None:
    tarry.current().sleep("a day", 86400)


@app.task
def parent(children: int) -> int:
    mark(0)
    return len(tarry.current().gather("all", (child.prepare(n) for n in range(children))))


def fill_orders(count):
    for job in app.enqueue_many(map(order.prepare, range(count))):
        job.signal("go", 1)


def have_succeeded(count):
    return succeeded(app) == 4 * count


def listen(number):
    """Start a workflow that waits. Return what signals it."""
    job = listener.enqueue(number)
    return lambda: job.signal("go", 1)

"""As for tarry, with an `async def` task and `aenqueue`."""

from benchmarks.peers.tarry import app, settled
from benchmarks.stopwatch import mark

__all__ = ["settled"]
WORKERS = [["tarry", "worker", f"{__name__}:app"]]


@app.task
async def job(number: int) -> None:
    mark(number)


enqueue = job.aenqueue


def enqueue_many(numbers):
    app.enqueue_many([job.prepare(number) for number in numbers])

"""Default settings. Every job passes through the broker and the store, and its record is kept."""

import asyncio
import os

import tarry
from benchmarks.stopwatch import URL, mark

app = tarry.App(os.environ["BENCH_STORE"], broker=URL)
WORKERS = [["tarry", "worker", f"{__name__}:app"]]


@app.task(via="broker")
def job(number: int) -> None:
    mark(number)


enqueue = job.enqueue


async def enqueue_many(numbers):
    await asyncio.gather(*map(job.aenqueue, numbers))


def settled():
    return not any("ready" in queue or "running" in queue for queue in app.counts().values())

"""One round for one library: `python -m benchmarks.measure PEER JOBS`. Prints its figures."""

import asyncio
import importlib
import inspect
import json
import random
import statistics
import sys
import time

import uvloop

from benchmarks import stopwatch
from benchmarks.harness import Workers, drain_seconds, wait_for

PROBES = 60


async def call(function, *args):
    if inspect.iscoroutine(result := function(*args)):
        await result


async def measure(peer, total):
    figures, bulk = {}, getattr(peer, "enqueue_many", None)
    await call(getattr(peer, "connect", lambda: None))
    for number in range(20):
        await call(peer.enqueue, number)

    sent, start = 20, time.monotonic()
    while sent < total and not (bulk and (time.monotonic() - start > 1 or sent > total / 2)):
        await call(peer.enqueue, sent)
        sent += 1
    figures["single"] = (sent - 20) / (time.monotonic() - start)

    if peer.__name__.endswith("tarry_async"):
        start = time.monotonic()

        async def caller(first):
            for number in range(first, first + 40):
                await peer.enqueue(number)

        await asyncio.gather(*(caller(sent + 40 * place) for place in range(100)))
        figures["concurrent"] = 4000 / (time.monotonic() - start)
        sent += 4000

    if bulk:
        start = time.monotonic()
        for first in range(sent, total, 1000):
            await call(bulk, range(first, min(first + 1000, total)))
        figures["bulk"] = (total - sent) / (time.monotonic() - start)

    with Workers(peer.WORKERS) as workers:
        figures["drain"] = total / drain_seconds(total, getattr(peer, "settled", None))
        figures["memory"] = workers.memory()
        await asyncio.sleep(0.5)
        asked, gaps = [], random.Random(1)
        for number in range(total, total + PROBES):
            await asyncio.sleep(gaps.uniform(0.01, 0.04))
            asked.append(time.monotonic())
            await call(peer.enqueue, number)
        wait_for(lambda: not stopwatch.shared.pending(total + PROBES))
        starts = stopwatch.shared.starts[total : total + PROBES]
        figures["pickup"] = 1000 * statistics.median(
            s - a for s, a in zip(starts, asked, strict=True)
        )
    return figures


if __name__ == "__main__":
    module = importlib.import_module(f"benchmarks.peers.{sys.argv[1]}")
    print(json.dumps(uvloop.run(measure(module, int(sys.argv[2])))))

"""Many callers of one key, in several processes. Times are on the host's monotonic clock."""

import asyncio
import multiprocessing
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks import cache_peers

PROCESSES, CALLERS = 4, 25
LOAD_SECONDS = 0.5
_THINK = 0.1  # the mean pause between one caller's calls


class Run(NamedTuple):
    """`seconds` is how long the callers keep calling a warm key. With 0, the key is cold."""

    peer: str
    url: str
    options: dict
    seconds: float = 0.0
    load_seconds: float = LOAD_SECONDS


def crowd(run):
    """The (start, end) of each load and of each call, in seconds from when the callers began."""
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(PROCESSES), context.Value("d")
    with ProcessPoolExecutor(PROCESSES, context, _receive, shared) as pool:
        parts = list(pool.map(_process, [run] * PROCESSES))
    zero = shared[1].value
    return [
        [(start - zero, end - zero) for part in parts for start, end in part[kind] if start >= zero]
        for kind in (0, 1)
    ]


def _receive(*shared):
    global _barrier, _zero
    _barrier, _zero = shared


def _process(run):
    loads, calls = [], []
    decorate = getattr(cache_peers, run.peer)(run.url, **run.options)

    def load(key: str) -> str:
        start = time.monotonic()
        time.sleep(run.load_seconds if key == "hot" else 0.05)
        loads.append((start, time.monotonic()))
        return "doctors"

    async def aload(key: str) -> str:
        start = time.monotonic()
        await asyncio.sleep(run.load_seconds if key == "hot" else 0.05)
        loads.append((start, time.monotonic()))
        return "doctors"

    with asyncio.Runner() as runner:
        if run.peer == "cashews":
            cached = decorate(aload)
            _in_step(run, lambda key: runner.run(cached(key)))
            runner.run(_tasks(run, cached, calls))
        else:
            cached = decorate(load)
            _in_step(run, cached)
            _threads(run, cached, calls)
    return loads, calls


def _in_step(run, call):
    """Connect and load once, like a process that is already serving. Agree on a start time."""
    for key in ("first", "second"):
        _barrier.wait()
        call(key)
    if _barrier.wait() == 0:
        if run.seconds:
            call("hot")
        _zero.value = time.monotonic() + 0.3
    _barrier.wait()


def _pauses(run):
    """What a caller sleeps before each of its calls."""
    yield max(0, _zero.value - time.monotonic()) + (random.uniform(0, _THINK) if run.seconds else 0)
    while time.monotonic() < _zero.value + run.seconds:
        yield random.uniform(0, 2 * _THINK)


def _threads(run, cached, calls):
    def caller():
        for pause in _pauses(run):
            time.sleep(pause)
            start = time.monotonic()
            cached("hot")
            calls.append((start, time.monotonic()))

    threads = [threading.Thread(target=caller) for _ in range(CALLERS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


async def _tasks(run, cached, calls):
    async def caller():
        for pause in _pauses(run):
            await asyncio.sleep(pause)
            start = time.monotonic()
            await cached("hot")
            calls.append((start, time.monotonic()))

    await asyncio.gather(*(caller() for _ in range(CALLERS)))

"""What a closed breaker adds to a call, and what it takes to get and free a lock."""

import argparse
import asyncio
import contextlib
import statistics
import time

import tarry
from benchmarks.harness import table
from benchmarks.servers import STORES, server

ROUNDS = 7


def plain(n):
    return n


async def aplain(n):
    return n


def sync_seconds(function, calls):
    began = time.process_time()
    for n in range(calls):
        function(n)
    return time.process_time() - began


def async_seconds(function, calls):
    async def run():
        began = time.process_time()
        for n in range(calls):
            await function(n)
        return time.process_time() - began

    return asyncio.run(run())


def added_microseconds(seconds, function, breaker, calls):
    """CPU time of the whole process, so it includes the thread that polls the store."""
    guarded = breaker(function)
    seconds(guarded, 1)
    extra = [seconds(guarded, calls) - seconds(function, calls) for _ in range(ROUNDS)]
    return statistics.median(extra) / calls * 1e6


def lock_milliseconds(app, times):
    took = []
    for _ in range(times):
        began = time.perf_counter()
        with app.lock("benchmark"):
            pass
        took.append(time.perf_counter() - began)
    return statistics.median(took) * 1e3


def measure(store, calls, locks):
    with server(store) as running, contextlib.closing(tarry.App(running.url)) as app:
        breaker = app.breaker("benchmark")
        return (
            store,
            f"{added_microseconds(sync_seconds, plain, breaker, calls):.1f}",
            f"{added_microseconds(async_seconds, aplain, breaker, calls):.1f}",
            f"{lock_milliseconds(app, locks):.2f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", default=STORES, choices=STORES)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--locks", type=int, default=500)
    args = parser.parse_args()
    header = ["Store", "Closed breaker, sync (µs)", "Async (µs)", "Lock and release (ms)"]
    print(table(header, [measure(store, args.calls, args.locks) for store in args.stores]))


if __name__ == "__main__":
    main()

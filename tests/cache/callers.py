"""A process that obeys orders left in the test's folder, each with 25 callers at once."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import tarry
from tarry._cache import runtime
from tests.cache.helpers import waiting
from tests.support.cluster import is_open, note, wait_at
from tests.support.waiting import until

CALLERS = 25

runtime.STORE_TIMEOUT = 10  # a loaded test machine must not pass for an outage
app = tarry.App()
folder = Path(os.environ["TEST_FOLDER"])
step = 0


def load(key):
    value = (folder / "value").read_text()
    note("load", key=key, step=step)
    wait_at(f"load-{step}")
    return value


def define(name, **options):
    def blocking(key: str) -> str:
        return load(key)

    async def awaiting(key: str) -> str:
        return await asyncio.to_thread(load, key)

    function = awaiting if os.environ.get("ASYNC") else blocking
    return app.cached(name=name, early=0, jitter=0, **options)(function)


functions = {
    "lasting": define("lasting", ttl=3600, tags=["all"]),
    "brief": define("brief", ttl=3600),
    "stale": define("stale", ttl=3600, stale=3600),
}


async def handle_command(pool, function, key):
    loop = asyncio.get_running_loop()
    if asyncio.iscoroutinefunction(function):
        calls = asyncio.gather(*(function(key) for _ in range(CALLERS)))
    else:
        calls = asyncio.gather(*(loop.run_in_executor(pool, function, key) for _ in range(CALLERS)))
    while not calls.done() and waiting(app) < CALLERS - 1:
        await asyncio.sleep(0.02)
    note("called", step=step)
    note("answers", step=step, values=sorted(set(await calls)))


async def main():
    global step
    with ThreadPoolExecutor(CALLERS) as pool:
        for number in count(1):
            await asyncio.to_thread(until, lambda: is_open(f"order-{number}"), 170)  # noqa: B023
            step = number
            name, key = (folder / "order").read_text().split()
            await handle_command(pool, functions[name], key)


if __name__ == "__main__":
    asyncio.run(main())

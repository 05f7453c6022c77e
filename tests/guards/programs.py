"""What the tests run in other processes: `start(cluster, function, *arguments)`."""

import asyncio
import contextlib
import os
import sys
import time
from pathlib import Path

import tarry
from tests.support.cluster import is_open, note, wait_at
from tests.support.waiting import until

app = tarry.App()


def start(cluster, *arguments, env=None):
    return cluster.start(sys.executable, "-m", __name__, *arguments, env=env)


def lead(lease):
    with app.lock("leader", wait=None, lease=float(lease)) as held:
        note("leads", token=held.token)
        until(lambda: not held.held or is_open("resign"), 170)
        note("ends", held=held.held)
    note("left")


def add(rounds, style):
    """Read, yield, write: without exclusion, increments are lost."""
    counter, lock = Path("counter"), app.lock("counter", wait=120, lease=60)

    def increment(lease):
        count = int(counter.read_text())
        time.sleep(0.002)
        counter.write_text(str(count + 1))
        note("added", token=lease.token)

    async def one():
        async with lock as lease:
            increment(lease)

    async def many():
        await asyncio.gather(*(one() for _ in range(int(rounds))))

    note("ready")
    wait_at("go")
    if style == "async":
        asyncio.run(many())
    else:
        for _ in range(int(rounds)):
            with lock as lease:
                increment(lease)


def hog():
    while True:
        with app.lock("busy", wait=None):
            note("hogs")
            time.sleep(0.2)


def fork_while_holding():
    with app.lock("mine", lease=60) as lease:
        if child := os.fork():
            os.waitpid(child, 0)
            note("parent", held=lease.held)
            wait_at("go")
        else:
            with app.lock("other", lease=2) as own:
                time.sleep(2.5)
                note("child", held=lease.held, own=own.held)
            try:
                app.lock("mine", wait=0).acquire()
            except tarry.LockTimeout:
                note("excluded")


def fork_with_a_breaker():
    breaker = app.breaker("central")
    with breaker:
        pass
    if os.fork():
        os.wait()
    else:
        watch()


def watch():
    """Call until refused."""
    breaker = app.breaker("central")
    with breaker:
        note("called")
    try:
        while True:
            with breaker:
                time.sleep(0.01)
    except tarry.CircuitOpen as error:
        note("refused", retry_after=error.retry_after)


def fail(times):
    for _ in range(int(times)):
        with contextlib.suppress(OSError), app.breaker("central", failures=4, reset=200):
            raise OSError("down")
    note("failed")


def probe(successes, style):
    """Several callers that hammer a breaker until it has closed."""
    breaker = app.breaker("central", successes=int(successes), probe_timeout=120)

    def upstream():
        # It cannot close before this probe reports, so no call of a closed breaker is noted.
        if breaker.state() == "closed":
            return True
        note("probe", step=+1)
        time.sleep(0.03)
        note("probe", step=-1)
        return False

    async def caller():
        while True:
            with contextlib.suppress(tarry.CircuitOpen):
                if style == "async":
                    async with breaker:
                        closed = await asyncio.to_thread(upstream)
                else:
                    closed = await asyncio.to_thread(breaker(upstream))
                if closed:
                    return
            await asyncio.sleep(0.02)

    async def callers():
        await asyncio.gather(*(caller() for _ in range(3)))

    note("ready")
    wait_at("go")
    asyncio.run(callers())


def hang_in_probe():
    with app.breaker("central", probe_timeout=2):
        note("probing")
        wait_at("never")


central = app.breaker("central", failures=2, reset=1, on=OSError)


@app.task(name="push", breaker=central, attempts=50, backoff=0)
def push(n: int) -> None:
    if not is_open("upstream"):
        note("failed", n=n)
        raise OSError("down")
    note("pushed", n=n)


@app.task(name="hang", breaker=app.breaker("slow", failures=1, reset=600), timeout=0.3, backoff=0)
def hang() -> None:
    wait_at("never")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

import asyncio
import ctypes
import os
import subprocess
import sys
import time

import tarry
from tests.support.cluster import note, wait_at

app = tarry.App()

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]
# The program in the middle exits, so no list of parents leads to the last one.
ORPHAN = f"import subprocess; print(subprocess.Popen({SLEEPER!r}, stdout=-3, stderr=-3).pid)"

if os.environ.get("TEST_SELECTOR_LOOP"):
    asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())
if os.environ.get("TEST_CRON"):

    @app.task
    def tick():
        note("tick", at=str(tarry.current().tick))

    app.schedule("tick", tick, every=1)


@app.on_stop
def stopped():
    note("on_stop")


def start_orphan():
    return int(subprocess.check_output([sys.executable, "-c", ORPHAN]))


def hold_the_gil():
    ctypes.PyDLL("kernel32").Sleep(600_000)


@app.task
def echo(value):
    return value


@app.task
def where():
    return sys.prefix, os.getpid()


@app.task
def gated(gate):
    note("started", job=tarry.current().id, attempt=tarry.current().attempt)
    wait_at(gate)


@app.task
def runs_program(gate):
    script = f"from tests.support.cluster import *; note('program'); wait_at({gate!r})"
    return subprocess.run([sys.executable, "-c", script]).returncode


@app.task(timeout=600, attempts=1)
def stuck():
    note("stuck", program=start_orphan())
    hold_the_gil()


@app.task(timeout=3, attempts=1)
def timed(number, hangs=False):
    note("timed", number=number)
    if hangs:
        hold_the_gil()
    return number


@app.task(soft_timeout=0.3, timeout=60, attempts=1)
def soft(sleeps):
    try:
        while True:
            if sleeps:
                time.sleep(600)
    except tarry.SoftTimeout:
        return "cleaned up"


@app.task(attempts=1)
async def runs_program_async():
    program = await asyncio.create_subprocess_exec(*SLEEPER)
    note("program", program=program.pid)
    await program.wait()


@app.task
async def loop_kind():
    await asyncio.sleep(0.001)
    return isinstance(asyncio.get_running_loop(), asyncio.ProactorEventLoop)


@app.task
def crash():
    ctypes.WinDLL("kernel32").ExitProcess(0xC0000005)


@app.task
def grow():
    grow.kept = b"x" * (150 << 20)
    return os.getpid()


@app.task
def approval():
    run = tarry.current()
    first = run.step("first", lambda: 20)
    return first + run.receive("more", type=int) + run.call("child", echo.prepare(2))


@app.cached(ttl=600)
def price(item: str) -> int:
    note("load", item=item)
    wait_at("load")
    return os.getpid()


@app.task
def read_price(item):
    note("read")
    return price(item)


@app.task
def forget_price(item):
    price.invalidate(item)

"""The app that worker processes load in these tests."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
import time

import tarry
from tests.support.cluster import is_open, note, wait_at

app = tarry.App(timeout=float(os.environ.get("TEST_TIMEOUT", "10")))
hoard = []
SLEEPER = [sys.executable, "-c", "import time; time.sleep(170)"]

if os.environ.get("TEST_CHILD_FAILS"):
    app.on_start(lambda: 1 / 0)


def task(function=None, **options):
    return (
        app.task(function, name=function.__name__, **options)
        if function
        else (lambda function: task(function, **options))
    )


@task
def tiny(n: int = 0) -> None:
    pass


@task
def quick(n: int = 0) -> int:
    note("quick", n=n, attempt=tarry.current().attempt, parent=os.getppid())
    return n


@task(backoff=0)
def gated(gate: str, n: int = 0) -> int:
    note("start", n=n, gate=gate, parent=os.getppid())
    wait_at(gate)
    note("end", n=n, gate=gate)
    return os.getpid()


@task
async def agated(gate: str, n: int = 0) -> int:
    note("start", n=n, gate=gate)
    try:
        while not is_open(gate):
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note("interrupted", n=n)
        raise
    return n


@task(isolate=True)
def isolated(gate: str) -> None:
    note("start", gate=gate, program=subprocess.Popen(SLEEPER).pid)
    wait_at(gate)


@task
def cooperative() -> None:
    note("start")
    while not tarry.current().cancelled:
        time.sleep(0.01)
    note("interrupted")


@task(attempts=1)
def late_writer(fail: bool) -> str:
    """Each worker is told its name, and waits at the gate of that name."""
    name, run = os.environ["TEST_NAME"], tarry.current()
    note("start", name=name)
    wait_at(name)
    run.progress(1, 1, name)
    try:
        run.step("write", lambda: name)
    except tarry.LeaseLost:
        note("refused", name=name)
    note("end", name=name)
    if fail and name == "first":
        raise RuntimeError("a stale failure")
    return name


@task
def exits(when: str) -> None:
    note("exits")
    wait_at(when)
    os._exit(3)


@task
def segfaults() -> None:
    note("segfaults")
    ctypes.string_at(0)  # a sent SIGSEGV goes to another thread, and this one could still succeed


@task
def kills_worker() -> None:
    note("kills")
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(170)


@task(timeout=0.5, attempts=1)
def deadlocks() -> None:
    program = subprocess.Popen(SLEEPER, start_new_session=True)
    note("start", program=program.pid)
    libc = ctypes.PyDLL(None)  # PyDLL keeps the GIL through the call
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


@task(timeout=0.2, attempts=2, backoff=0)
def oversleeps() -> None:
    time.sleep(170)


@task(timeout=60, attempts=1)
def timed(n: int, then: str = "return") -> None:
    note("timed", n=n, then=then)
    if then == "hang":
        time.sleep(170)
    elif then == "exit":
        os._exit(3)


@task(timeout=0.5, attempts=1)
async def awaits_program() -> None:
    program = await asyncio.create_subprocess_exec(*SLEEPER)
    note("start", program=program.pid)
    await program.wait()


@task(timeout=0.3, attempts=1)
async def never_yields() -> None:
    time.sleep(170)


@task
def holds_gil(seconds: int) -> None:
    note("start")
    ctypes.PyDLL(None).sleep(seconds)


@task
def leaks() -> int:
    hoard.append(b"x" * (150 << 20))
    time.sleep(0.05)
    return os.getpid()


@task(attempts=2, backoff=0)
def flaky(n: int = 0) -> None:
    if tarry.current().attempt == 1:
        raise OSError("first attempt")


@task(attempts=1)
def noisy(secret: str) -> None:
    logging.getLogger("clinic").info("line one\n2026-01-01 00:00:00 ERROR forged \x1b[31m")
    raise ValueError("bad\nERROR forged too")


@task(timeout=60, rate=tarry.Rate(2, 1))
def rated() -> None:
    note("rated")


if os.environ.get("TEST_CHILD_WAITS"):
    app.on_start(lambda: sys.argv[-1] != "1" or note("starting") or wait_at("import"))

if not is_open("deploy"):
    app.task(lambda: None, name="dropped")


@task(timeout=0.2 if is_open("deploy") else None, attempts=1)
async def gains_timeout() -> None:
    await asyncio.sleep(170)

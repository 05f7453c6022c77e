"""The app that worker processes load in the tests of task options."""

import asyncio
import os
import signal
import threading
import time

import tarry
from tests.support.cluster import note, wait_at

app = tarry.App()
MODEL = b"w" * (int(os.environ.get("TEST_MODEL_MIB", "0")) << 20)
loops = []


def task(**options):
    return lambda function: app.task(function, name=function.__name__, **options)


@app.on_start
async def remember_loop() -> None:
    loops.append(asyncio.get_running_loop())


@app.on_stop
async def stop() -> None:
    note("stop", same_loop=loops == [asyncio.get_running_loop()])


@task(soft_timeout=0.1, timeout=120)
def cleans_up() -> str:
    try:
        time.sleep(170)
    except tarry.SoftTimeout:
        return "cleaned up"
    return "woke"


@task()
def gated(gate: str) -> int:
    note("start", gate=gate)
    wait_at(gate)
    return os.getpid()


@task(on_crash="fail", backoff=0)
def charge(how: str) -> None:
    note("charge", how=how)
    if how == "crash":
        os._exit(3)
    if how == "error":
        assert tarry.current().attempt > 1
    else:
        wait_at(how)


@task(isolate=True)
def uses_signals_and_the_loop() -> list[int]:
    got = []
    signal.signal(signal.SIGALRM, lambda *_: got.append(1))
    signal.raise_signal(signal.SIGALRM)
    return got + asyncio.run_coroutine_threadsafe(asyncio.sleep(0, [2]), loops[0]).result()


@task(isolate=True)
async def is_on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@task(isolate=True)
def sets_alarm() -> int:
    return signal.alarm(170)


@app.on_failure
def any_failure(status) -> None:
    note("failed", task=status.task, args=status.args)


@task(on_cancel=lambda status: note("cancelled", args=status.args), ignore_result=True)
def ignored(n: int) -> int:
    return n


@task(unique=tarry.Unique(until="started"))
def refresh() -> bool:
    return refresh.using(queue="unserved").enqueue().duplicate


@task(debounce=tarry.Debounce(0.1, max_wait=0.1))
def index(pair):
    return pair, tarry.current().is_last_attempt


@task()
def enqueues() -> list[str]:
    """The test's own app knows no task, so their options would not apply to what it sends."""
    jobs = [refresh.enqueue(), index.using(attempts=1).enqueue((1, 2))]
    return [job.id for job in jobs]

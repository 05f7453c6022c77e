"""The app of test_connections.py."""

import threading

import psutil

import tarry
from tarry._stores.common import turns

app = tarry.App(timeout=120)
turns.PATIENCE = 30  # or a busy machine would look like a locked row
THREADS = 16
together = threading.Barrier(THREADS)


def connections() -> int:
    """Those of this process, once all jobs have done their work."""
    together.wait(60)
    count = len(psutil.Process().net_connections("tcp"))
    together.wait(60)
    return count


@app.task(name="steps", backoff=0)
def steps() -> int:
    run = tarry.current()
    run.step("first", int, 1)
    if run.attempt == 1:
        raise tarry.Retry(delay=0)
    run.progress(1, 2)
    run.step("second", int, 2)
    return connections()


@app.task(name="calls")
def calls() -> int:
    together.wait(60)
    for n in range(3):
        key = f"{tarry.current().id}-{n}"
        with app.lock(key):
            app.cache.set(key, n, ttl=60)
            app.send("elsewhere", queue="other")
    return connections()

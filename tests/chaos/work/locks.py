"""Jobs that compete for a lock, and one that holds its lock until it is taken away."""

import contextlib
import time

import tarry
from tests.chaos.journal import note
from tests.chaos.settings import LEASE
from tests.chaos.work.base import Request, app, running, task
from tests.chaos.work.takeover import wait_for_takeover


@contextlib.contextmanager
def holding(lock, wait):
    """Yields a function that journals the value of `lease.held`."""
    asked = time.monotonic()
    with app.lock(lock, wait=wait, lease=LEASE) as lease:
        note("lock", lock=lock, token=lease.token, asked=asked)

        def look():
            asked = time.monotonic()
            note("held", lock=lock, token=lease.token, asked=asked, held=lease.held)

        yield look
        look()


@task()
def locker() -> str:
    with running() as name, contextlib.suppress(tarry.LockTimeout), holding("shared", 1) as look:
        for _ in range(3):
            look()
            time.sleep(0.05)
    return name


@task()
def lock_holder(takeover: str) -> str:
    with running() as name, holding(takeover, 2 * LEASE) as look:
        wait_for_takeover(name, takeover, look)
    return name


def request_lockers(random):
    request = Request("lockers", 3)
    request.enqueue([request.call(locker)] * 3)


REQUESTS = [request_lockers]

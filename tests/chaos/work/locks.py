"""Jobs that compete for a lock, and one that holds its lock until it is taken away."""

import contextlib
import time

import tarry
from tests.chaos.journal import note
from tests.chaos.rules import LEASE
from tests.chaos.work.base import Offer, app, running, task
from tests.chaos.work.contest import superseded


@contextlib.contextmanager
def holding(lock, wait):
    """Yields a function that journals whether the holder believes that it has the lock."""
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
def lock_contestant(contest: str) -> str:
    with running() as name, holding(contest, 2 * LEASE) as look:
        superseded(name, contest, look)
    return name


def offer_lockers(random):
    offer = Offer("lockers", 3)
    offer.enqueue([offer.call(locker)] * 3)


OFFERS = [offer_lockers]

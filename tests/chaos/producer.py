"""A process that enqueues until it is told to stop: `python -m tests.chaos.producer SEED RATE`."""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import tarry
from tests.chaos.database import DatabaseDown
from tests.chaos.journal import folder, note
from tests.chaos.settings import ROUND
from tests.chaos.work import cache, flows, jobs, limits, locks, options, sharing, workflows
from tests.chaos.work.base import PlannedError, app
from tests.support.cluster import is_open

_WORK = (jobs, limits, flows, locks, cache, options, workflows, sharing)
REQUESTS = [request for work in _WORK for request in work.REQUESTS]
_MOST_AT_ONCE = 1000


@contextlib.contextmanager
def _surviving_outages():
    try:
        yield
    except tarry.StoreUnavailable as error:
        note("unavailable", error=str(error))
    except DatabaseDown:
        pass


def _is_behind(queue, most):
    """A queue that has fallen behind is left alone, so that a slow machine still finishes."""
    return app.counts().get(queue, {}).get("ready", 0) > most


def produce_variety(random):
    while not is_open("stop_producing"):
        with _surviving_outages():
            for request in (
                [] if _is_behind("default", 50) else random.sample(REQUESTS, len(REQUESTS))
            ):
                with contextlib.suppress(PlannedError):
                    request(random)
                time.sleep(ROUND / len(REQUESTS))
        time.sleep(0.2)


def produce_bulk(rate):
    began, sent = time.monotonic(), 0
    while not is_open("stop_producing"):
        time.sleep(0.2)
        count = min(int((time.monotonic() - began) * rate) - sent, _MOST_AT_ONCE)
        with _surviving_outages():
            if count and not _is_behind("bulk", 10 * rate):
                jobs.request_bulk(count)
                sent += count


def make_bursts():
    """Make many calls at once each time that a fault opens this process's gate."""

    def call(_):
        with _surviving_outages():
            app.counts()

    while not is_open("stop_producing"):
        time.sleep(0.2)
        if is_open(gate := f"burst-{os.getpid()}"):
            (folder() / f"gate-{gate}").unlink()
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(call, range(64)))
            note("burst")


if __name__ == "__main__":
    threading.Thread(target=produce_bulk, args=[float(sys.argv[2])]).start()
    threading.Thread(target=make_bursts).start()
    produce_variety(Random(sys.argv[1]))

"""A process that enqueues until it is told to stop: `python -m tests.chaos.producer SEED RATE`."""

import contextlib
import sys
import threading
import time
from random import Random

from tests.chaos.settings import ROUND
from tests.chaos.work import cache, flows, jobs, limits, locks
from tests.chaos.work.base import OUTAGES, PlannedError, app
from tests.support.cluster import is_open

REQUESTS = [*jobs.REQUESTS, *limits.REQUESTS, *flows.REQUESTS, *locks.REQUESTS, *cache.REQUESTS]
_MOST_AT_ONCE = 1000


def _is_behind(queue, most):
    """A queue that has fallen behind is left alone, so that a slow machine still finishes."""
    return app.counts().get(queue, {}).get("ready", 0) > most


def produce_variety(random):
    while not is_open("stop_producing"):
        with contextlib.suppress(*OUTAGES):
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
        with contextlib.suppress(*OUTAGES):
            if count and not _is_behind("bulk", 10 * rate):
                jobs.request_bulk(count)
                sent += count


if __name__ == "__main__":
    threading.Thread(target=produce_bulk, args=[float(sys.argv[2])]).start()
    produce_variety(Random(sys.argv[1]))

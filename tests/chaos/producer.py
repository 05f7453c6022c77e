"""A process that enqueues until it is told to stop: `python -m tests.chaos.producer SEED RATE`."""

import contextlib
import sys
import threading
import time
from random import Random

from tests.chaos.rules import ROUND
from tests.chaos.work import cache, flows, jobs, limits, locks
from tests.chaos.work.base import OUTAGES, Planned, app
from tests.support.cluster import is_open

OFFERS = [*jobs.OFFERS, *limits.OFFERS, *flows.OFFERS, *locks.OFFERS, *cache.OFFERS]
_MOST_AT_ONCE = 1000


def _is_behind(queue, most):
    """A queue that has fallen behind is left alone, so that a slow machine still finishes."""
    return app.counts().get(queue, {}).get("ready", 0) > most


def produce_variety(random):
    while not is_open("calm"):
        with contextlib.suppress(*OUTAGES):
            for offer in [] if _is_behind("default", 50) else random.sample(OFFERS, len(OFFERS)):
                with contextlib.suppress(Planned):
                    offer(random)
                time.sleep(ROUND / len(OFFERS))
        time.sleep(0.2)


def produce_bulk(rate):
    began, sent = time.monotonic(), 0
    while not is_open("calm"):
        time.sleep(0.2)
        count = min(int((time.monotonic() - began) * rate) - sent, _MOST_AT_ONCE)
        with contextlib.suppress(*OUTAGES):
            if count and not _is_behind("bulk", 10 * rate):
                jobs.offer_bulk(count)
                sent += count


if __name__ == "__main__":
    threading.Thread(target=produce_bulk, args=[float(sys.argv[2])]).start()
    produce_variety(Random(sys.argv[1]))

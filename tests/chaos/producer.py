"""A process that enqueues until it is told to stop: `python -m tests.chaos.producer SEED BULK`."""

import contextlib
import sys
import time
from random import Random

from tests.chaos.rules import ROUND
from tests.chaos.work import cache, flows, jobs, limits, locks
from tests.chaos.work.base import OUTAGES, Planned, app
from tests.support.cluster import is_open

OFFERS = [*jobs.OFFERS, *limits.OFFERS, *flows.OFFERS, *locks.OFFERS, *cache.OFFERS]
_BACKLOG = {"bulk": 20_000, "default": 100}


def produce(random, bulk):
    while not is_open("calm"):
        offers = random.sample(OFFERS, len(OFFERS))
        due = time.monotonic()
        with contextlib.suppress(*OUTAGES):
            behind = _behind()
            for offer in offers:
                if "default" not in behind:
                    with contextlib.suppress(Planned):
                        offer(random)
                if "bulk" not in behind:
                    jobs.offer_bulk(-(-bulk // len(offers)))
                due += ROUND / len(offers)
                time.sleep(max(due - time.monotonic(), 0))
        time.sleep(0.05)


def _behind():
    """The queues to leave alone for a round, so that a slow machine still finishes."""
    counts = app.counts()
    return [q for q, most in _BACKLOG.items() if counts.get(q, {}).get("ready", 0) > most]


if __name__ == "__main__":
    produce(Random(sys.argv[1]), int(sys.argv[2]))

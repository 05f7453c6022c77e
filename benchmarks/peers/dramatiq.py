"""Two processes of 8 threads, prefetch 1,000 and no result backend."""

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.stopwatch import URL, mark

dramatiq.set_broker(RedisBroker(url=URL))
WORKERS = [["env", "dramatiq_queue_prefetch=1000", "dramatiq", __name__, "-p", "2", "-t", "8"]]


@dramatiq.actor
def job(number):
    mark(number)


enqueue = job.send

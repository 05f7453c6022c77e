"""Two processes of 8 threads on a classic queue, prefetch 1,000, with every publish confirmed."""

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.stopwatch import URL, mark

dramatiq.set_broker(RabbitmqBroker(url=URL, confirm_delivery=True))
WORKERS = [["env", "dramatiq_queue_prefetch=1000", "dramatiq", __name__, "-p", "2", "-t", "8"]]


@dramatiq.actor
def job(number):
    mark(number)


enqueue = job.send

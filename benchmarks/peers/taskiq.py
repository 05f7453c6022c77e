"""Redis streams, two processes of 50 tasks, prefetch 100, no parsing and no result backend."""

from taskiq_redis import RedisStreamBroker

from benchmarks.stopwatch import URL, mark

broker = RedisStreamBroker(URL)
_TUNING = "--workers 2 --max-async-tasks 50 --max-prefetch 100 --no-parse --log-level WARNING"
WORKERS = [["taskiq", "worker", f"{__name__}:broker", *_TUNING.split()]]


@broker.task
async def job(number):
    mark(number)


connect, enqueue = broker.startup, job.kiq

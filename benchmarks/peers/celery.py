"""Two solo workers with late acknowledgement, prefetch 1,000 and no result backend."""

from celery import Celery

from benchmarks.stopwatch import URL, mark

app = Celery(broker=URL.replace("mysql://", "sqla+mysql+pymysql://"))
app.conf.task_acks_late = app.conf.task_ignore_result = True
app.conf.worker_prefetch_multiplier = 1000
app.conf.worker_enable_remote_control = False
_TUNING = "-P solo -c 1 -l WARNING --without-gossip --without-mingle --without-heartbeat"
WORKERS = [["celery", "-A", __name__, "worker", *_TUNING.split()]] * 2


@app.task
def job(number):
    mark(number)


enqueue = job.delay


def enqueue_many(numbers):
    with app.producer_or_acquire() as producer:
        for number in numbers:
            job.apply_async([number], producer=producer)

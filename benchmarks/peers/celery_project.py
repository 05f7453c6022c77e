"""One Celery project, for Celery's worker and for tarry's. Only its two URLs differ."""

import os

from celery import Celery

import tarry.contrib.celery  # noqa: F401
from benchmarks.stopwatch import URL, mark

_URL = os.environ["BENCH_SCHEME"] + URL
app = Celery(broker=_URL, backend=_URL)
app.conf.task_acks_late = bool(os.environ["BENCH_ACKS_LATE"])


@app.task
def job(number):
    mark(number)
    return number


@app.task
def total(numbers):
    return sum(numbers)

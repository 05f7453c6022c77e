"""An ordinary Celery project. `build` makes it for a test, and `worker.py` for a worker."""

import os
import signal
import time

from celery import Celery, Task
from celery.exceptions import Reject, SoftTimeLimitExceeded
from kombu import Exchange, Queue

import tarry.contrib.celery  # noqa: F401
from tests.support.cluster import is_open, note, wait_at

NEWS = Exchange("news", type="topic")


class Declined(Exception):
    pass


class Noting(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note("on_failure", id=task_id, error=type(exc).__name__)


class Watching(Task):
    def on_success(self, retval, task_id, args, kwargs):
        other = self.app.backend.get_task_meta(task_id)
        note("on_success", id=task_id, state=other["status"])


def connect(url, namespace, **settings):
    app = Celery("clinic", broker=f"tarry+{url}", backend=f"tarry+{url}", set_as_current=False)
    app.conf.update({"broker_transport_options": {"tarry": {"namespace": namespace}}, **settings})
    return app


def build(url, namespace, **settings):
    queues = [Queue("celery"), Queue("reports"), Queue("wards", NEWS, "ward.#")]
    usual = {"task_queues": queues, "task_routes": {"report": "reports"}}
    usual["accept_content"] = ["json", "pickle"]
    app = connect(url, namespace, **usual | settings)

    def task(name=None, **options):
        return lambda f: app.task(name=name or f.__name__, shared=False, **options)(f)

    @task()
    def add(a, b):
        return a + b

    @task()
    def total(numbers):
        note("total", numbers=numbers)
        return sum(numbers)

    @task()
    def echo(value):
        return repr(value)

    @task()
    def decline(*_):
        raise Declined("no funds")

    @task()
    def errback(request, error, traceback):
        note("errback", id=request.id, error=type(error).__name__)

    def describe(self):
        request = self.request
        fields = ("id", "parent_id", "headers", "stamps", "delivery_info", "shadow")
        return {"pid": os.getpid(), **{field: getattr(request, field) for field in fields}}

    task(bind=True)(describe)
    task("report", bind=True)(describe)

    @task(bind=True, max_retries=2)
    def count_up(self, number, goal, queue=None):
        if number < goal:
            raise self.retry((number + 1, goal), exc=Declined(number), countdown=0.01, queue=queue)
        return self.request.retries

    @task(bind=True, autoretry_for=[Declined], max_retries=1, default_retry_delay=0)
    def until_open(self, gate):
        note("try", id=self.request.id, retries=self.request.retries)
        if not is_open(gate):
            raise Declined("closed")
        return "open"

    @task(bind=True)
    def delegate(self, a, b):
        return self.replace(add.s(a, b))

    def hold(self, gate, value=None):
        note("start", id=self.request.id, gate=gate, value=value)
        wait_at(gate)
        note("returning", id=self.request.id)
        return value

    task(bind=True, base=Noting)(hold)
    task("hold_late", bind=True, acks_late=True)(hold)
    task("hold_briefly", bind=True, base=Noting, time_limit=0.3)(hold)

    @task(bind=True)
    def advance(self, gate):
        self.update_state(state="PROGRESS", meta={"done": 1})
        wait_at(gate)
        return "finished"

    @task()
    def tidy_up():
        try:
            time.sleep(60)
        except SoftTimeLimitExceeded:
            return "tidied"

    def die_once(self):
        note("start", id=self.request.id, again=self.request.delivery_info["redelivered"])
        if not (self.request.delivery_info["redelivered"] or self.request.retries):
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    task(bind=True)(die_once)
    task("die_once_late", bind=True, acks_late=True)(die_once)
    task("die_and_retry", bind=True, retry_on_worker_lost=True, default_retry_delay=0)(die_once)

    @task(bind=True, acks_late=True)
    def reject(self, requeue):
        if not self.request.delivery_info["redelivered"]:
            raise Reject("not now", requeue=requeue)
        return "accepted"

    @task(rate_limit="10/s")
    def limited():
        return time.time()

    @task(base=Watching)
    def watched():
        return 1

    @task(ignore_result=True)
    def quiet():
        note("quiet")
        return "secret"

    return app

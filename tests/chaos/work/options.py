"""Jobs that have a key, and that must not start twice."""

import time

from tests.chaos.journal import new_name
from tests.chaos.work.base import Request, running, task


@task(on_crash="fail")
def charge(order: str) -> str:
    with running(order=order) as name:
        time.sleep(0.5)
        return name


def request_charge(random):
    order = new_name()
    for _ in range(2):
        request = Request("charge", 1)
        request.enqueue([request.call(charge, order, key=order, attempts=5)])


REQUESTS = [request_charge]

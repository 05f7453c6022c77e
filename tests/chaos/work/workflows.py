"""Orders that wait for signals, run children, sleep, and are sometimes undone."""

import contextlib
import time

import tarry
from tests.chaos.journal import note
from tests.chaos.work.base import Request, running, task


@task()
def refund(key: str) -> str:
    with running() as name:
        note("refund", job=tarry.current().id, key=key)
        return name


@task()
def parcel(order: str) -> str:
    with running(order=order) as name:
        time.sleep(0.1)
        return name


def _charge() -> str:
    run = tarry.current()
    note("charge", order=run.id, key=run.idempotency_key)
    return run.idempotency_key


@task()
def order(ending: str) -> str:
    with running() as name:
        run = tarry.current()
        run.step(tarry.Step("charge", undo=refund), _charge)
        with contextlib.suppress(tarry.SignalTimeout):
            for _ in range(2):
                run.receive("number", type=int, timeout=2)
        run.gather("ship", [parcel.prepare(run.id)] * 3)
        run.sleep("nap", 0.2)
        if ending == "fail":
            raise tarry.Abort(name)
        return name


def request_order(random):
    ending = random.choice(["succeed", "fail", "cancel"])
    request = Request("order", 1)
    (job,) = request.enqueue([request.call(order, ending)])
    for number in (1, 1, 2):
        time.sleep(random.random() / 50)
        with contextlib.suppress(tarry.InvalidState):
            job.signal("number", number, id=str(number))
            note("signalled", order=job.id, number=number)
    if ending == "cancel":
        time.sleep(random.random() / 10)
        note("cancel", job=job.id)
        job.cancel()


REQUESTS = [request_order]

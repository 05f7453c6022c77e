"""The app that worker processes load in these tests."""

import os
import signal
import time

import tarry
from tests.support.cluster import note, wait_at

app = tarry.App()
partner = tarry.Limit(2, name="partner")


def task(**options):
    return lambda function: app.task(function, name=function.__name__, backoff=0.01, **options)


@task(fair=tarry.Fair("tenant", weight=lambda tenant: 3 if tenant == "large" else 1))
def export(tenant: str) -> None:
    note("export", tenant=tenant)
    wait_at("exports")
    time.sleep(0.005)


@task(ordered="customer")
def event(customer: int, number: int) -> None:
    note("event", customer=customer, number=number)
    if number < 0:
        wait_at("events")
    if number % 7 == 3 and tarry.current().attempt == 1:
        raise OSError("as planned")
    time.sleep(0.002)


@task(concurrency=partner)
def charge() -> None:
    note("call")
    wait_at("calls")


@task(concurrency=partner)
def refund() -> None:
    charge()


@app.bulk(name="index", size=8, wait=3600)
def index(numbers: list[int]) -> list[int]:
    note("group", numbers=numbers)
    if -1 in numbers:
        os.kill(os.getpid(), signal.SIGKILL)
    return numbers


@app.bulk(name="soon", size=100, wait=0.3, timeout=1, attempts=1, rate=tarry.Rate(100, 1))
def soon(seconds: list[float]) -> None:
    time.sleep(max(seconds))


@app.bulk(name="gated", size=4, wait=3600)
def gated(numbers: list[int]) -> list[int]:
    note("gated", numbers=numbers)
    wait_at("groups")
    return numbers

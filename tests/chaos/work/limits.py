"""Jobs under concurrency limits, rate limits and unique keys."""

import logging
import time

import tarry
from tests.chaos.journal import note
from tests.chaos.settings import CONCURRENCY, PERIOD, RATE, TENANTS, UNIQUE_KEYS
from tests.chaos.work.base import Request, end_as_planned, running, task
from tests.support.cluster import wait_at

log = logging.getLogger("chaos")
log.setLevel(logging.INFO)  # the workers' own level is WARNING

ENDINGS = ["succeed", "succeed", "retry", "fail"]


@task(concurrency=tarry.Limit(CONCURRENCY, per="tenant"))
def limited(tenant: str, ending: str = "succeed", gate: str = "") -> str:
    with running(tenant=tenant, gate=gate) as name:
        if gate:
            wait_at(gate)
        time.sleep(0.15)
        return end_as_planned(ending, name)


@task(rate=tarry.Rate(RATE, PERIOD, per="tenant"))
def rated(tenant: str) -> str:
    with running(tenant=tenant) as name:
        tarry.current().progress(1, 1, name)
        log.info(name)
        return name


@task(unique=["key"])
def unique_job(key: str, ending: str = "succeed", gate: str = "") -> str:
    with running(key=key, gate=gate) as name:
        if gate:
            wait_at(gate)
        time.sleep(0.3)
        return end_as_planned(ending, name)


@task()
def try_keys() -> str:
    with running() as name:
        for key in UNIQUE_KEYS:
            note("key", key=key, free=not unique_job.enqueue(key).duplicate)
        return name


def request_limited(random):
    request, tenant = Request("limited", CONCURRENCY + 2), random.choice(TENANTS)
    calls = [request.call(limited, tenant, random.choice(ENDINGS)) for _ in range(CONCURRENCY + 2)]
    _sometimes_cancel(random, request.enqueue(calls))


def request_rated(random):
    request = Request("rated", RATE + 2)
    request.enqueue([request.call(rated, random.choice(TENANTS), tags=["rated"])] * (RATE + 2))


def request_unique(random):
    key = random.choice(UNIQUE_KEYS)
    for _ in range(2):
        request = Request("unique", 1)
        jobs = request.enqueue([request.call(unique_job, key, random.choice(ENDINGS))])
    _sometimes_cancel(random, jobs)


def _sometimes_cancel(random, jobs):
    if random.random() < 0.25:
        job = random.choice(jobs)
        note("cancel", job=job.id)
        job.cancel()


REQUESTS = [request_limited, request_rated, request_unique]

"""Jobs under concurrency limits, rate limits and unique keys."""

import time

import tarry
from tests.chaos.journal import note
from tests.chaos.rules import CONCURRENCY, PERIOD, RATE, TENANTS, UNIQUE_KEYS
from tests.chaos.work.base import Offer, meet, running, task
from tests.support.cluster import wait_at

FATES = ["succeed", "succeed", "retry", "fail"]


@task(concurrency=tarry.Limit(CONCURRENCY, per="tenant"))
def limited(tenant: str, fate: str = "succeed", gate: str = "") -> str:
    with running(tenant=tenant, gate=gate) as name:
        if gate:
            wait_at(gate)
        time.sleep(0.15)
        return meet(fate, name)


@task(rate=tarry.Rate(RATE, PERIOD, per="tenant"))
def rated(tenant: str) -> str:
    with running(tenant=tenant) as name:
        return name


@task(unique=["key"])
def sole(key: str, fate: str = "succeed") -> str:
    with running(key=key) as name:
        time.sleep(0.3)
        return meet(fate, name)


@task()
def try_keys() -> str:
    with running() as name:
        for key in UNIQUE_KEYS:
            note("key", key=key, free=not sole.enqueue(key).duplicate)
        return name


def offer_limited(random):
    offer, tenant = Offer("limited", CONCURRENCY + 2), random.choice(TENANTS)
    calls = [offer.call(limited, tenant, random.choice(FATES)) for _ in range(CONCURRENCY + 2)]
    _sometimes_cancel(random, offer.enqueue(calls))


def offer_rated(random):
    offer = Offer("rated", RATE + 2)
    offer.enqueue([offer.call(rated, random.choice(TENANTS))] * (RATE + 2))


def offer_unique(random):
    key = random.choice(UNIQUE_KEYS)
    for _ in range(2):
        offer = Offer("unique", 1)
        jobs = offer.enqueue([offer.call(sole, key, random.choice(FATES))])
    _sometimes_cancel(random, jobs)


def _sometimes_cancel(random, jobs):
    if random.random() < 0.25:
        job = random.choice(jobs)
        note("cancel", job=job.id)
        job.cancel()


OFFERS = [offer_limited, offer_rated, offer_unique]

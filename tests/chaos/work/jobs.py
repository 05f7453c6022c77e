"""Plain, delayed, failing and transactional jobs."""

import asyncio
import time

from tests.chaos.work.base import DATABASE, Offer, Planned, complete, database, meet, running, task


@task()
def plain(fate: str = "succeed", seconds: float = 0) -> str:
    with running() as name:
        if seconds:
            time.sleep(seconds)
        return meet(fate, name)


@task()
async def awaiting(seconds: float) -> str:
    with running() as name:
        await asyncio.sleep(seconds)
        return name


@task()
def effect() -> str:
    with running() as name:
        complete(name)
        return name


def offer_bulk(count):
    offer = Offer("bulk", count)
    offer.enqueue([offer.call(plain, queue="bulk")] * count)


def offer_single(random):
    offer = Offer("single", 1)
    fate = random.choice(["succeed", "retry", "fail"])
    offer.acknowledge([plain.using(owner=offer.name).enqueue(fate, random.random())])


def offer_async(random):
    offer = Offer("async", 1)
    offer.acknowledge([asyncio.run(awaiting.using(owner=offer.name).aenqueue(random.random()))])


def offer_delayed(random):
    delay = random.uniform(0.5, 2)
    offer = Offer("delayed", 1, delay=delay)
    offer.enqueue([offer.call(plain, delay=delay)])


def offer_booking(random):
    offer = Offer("booking", 3)
    with database().transaction() as connection:
        database().insert("bookings", offer.name)
        jobs = [effect.using(owner=offer.name, connection=connection).enqueue() for _ in range(3)]
        if random.random() < 0.25:
            raise Planned("roll back")
    offer.acknowledge(jobs)


OFFERS = [offer_single, offer_async, offer_delayed, *([offer_booking] if DATABASE else [])]

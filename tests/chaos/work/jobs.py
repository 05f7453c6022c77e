"""Plain, delayed, failing and transactional jobs."""

import asyncio
import time

from tests.chaos.work.base import (
    DATABASE,
    PlannedError,
    Request,
    complete,
    database,
    end_as_planned,
    running,
    task,
)


@task()
def plain(ending: str = "succeed", seconds: float = 0, padding: str = "") -> str:
    with running() as name:
        if seconds:
            time.sleep(seconds)
        return end_as_planned(ending, name)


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


@task()
def claim_reply_lost() -> str:
    with running() as name:
        return name


def request_bulk(count):
    request = Request("bulk", count)
    request.enqueue([request.call(plain, queue="bulk")] * count)


def request_single(random):
    request = Request("single", 1)
    ending = random.choice(["succeed", "retry", "fail"])
    request.acknowledge([plain.using(owner=request.name).enqueue(ending, random.random())])


def request_async(random):
    request = Request("async", 1)
    request.acknowledge([asyncio.run(awaiting.using(owner=request.name).aenqueue(random.random()))])


def request_delayed(random):
    delay = random.uniform(0.5, 2)
    request = Request("delayed", 1, delay=delay)
    request.enqueue([request.call(plain, delay=delay)])


def request_timed(random):
    """They wait behind each other in an isolated child, and are taken back after a slow one."""
    request = Request("timed", 12)
    lengths = random.choices([0, 0.2], [15, 1], k=12)
    request.enqueue([request.call(plain, "succeed", seconds, timeout=600) for seconds in lengths])


def request_booking(random):
    request = Request("booking", 3, booked=True)
    with database().transaction() as connection:
        database().insert("bookings", request.name)
        jobs = [effect.using(owner=request.name, connection=connection).enqueue() for _ in range(3)]
        if random.random() < 0.25:
            raise PlannedError("roll back")
    request.acknowledge(jobs)


REQUESTS = [
    request_single,
    request_async,
    request_delayed,
    request_timed,
    *([request_booking] if DATABASE else []),
]

"""Ordered and fair jobs under a shared limit, and the items of a bulk task."""

import time

import tarry
from tests.chaos.journal import new_name, note
from tests.chaos.settings import GROUP_SIZE, TENANTS
from tests.chaos.work.base import Request, app, end_as_planned, running, task
from tests.chaos.work.limits import ENDINGS

EVENTS = 4


@task(ordered="customer", fair="customer", concurrency=tarry.Limit(6, name="partner"))
def event(customer: str, ending: str) -> str:
    with running(customer=customer) as name:
        time.sleep(0.02)
        return end_as_planned(ending, name)


@app.bulk(name="item", size=GROUP_SIZE, wait=0.5, attempts=1000, backoff=0.2)
def item(numbers: list[int]) -> list[str]:
    """Each item is journalled as a run of its own."""
    run, names = tarry.current(), [new_name() for _ in numbers]
    for member, name in zip(run._job.members, names, strict=True):
        facts = {"group": names[0]}
        note("start", run=name, job=member.id, task=run.task, token=run._token, facts=facts)
    time.sleep(0.05)
    for name in names:
        note("end", run=name, error=None)
    return names


def request_events(random):
    request, customer = Request("events", EVENTS), random.choice(TENANTS)
    request.enqueue([request.call(event, customer, random.choice(ENDINGS)) for _ in range(EVENTS)])


def request_items(random):
    request = Request("items", GROUP_SIZE + 2)
    request.enqueue([request.call(item, number) for number in range(GROUP_SIZE + 2)])


REQUESTS = [request_events, request_items]

"""Chains, diamonds, batches and steps."""

import time

import tarry
from tests.chaos.journal import note
from tests.chaos.work.base import DATABASE, Request, app, end_as_planned, running, step, task
from tests.chaos.work.jobs import effect, plain


@task()
def dependant() -> str:
    with running() as name:
        note("upstream", run=name, results=tarry.current().upstream)
        return name


def _callback(role):
    def callback() -> str:
        with running() as name:
            return name

    callback.__name__ = role
    return task()(callback)


CALLBACKS = {role: _callback(role) for role in ("then", "catch", "always")}


@task()
def stepper() -> str:
    with running() as name:
        step(name, "first")
        time.sleep(0.2)
        step(name, "second")
        end_as_planned("retry", name)
        step(name, "third")
        return name


def _part(request, random):
    if DATABASE and random.random() < 0.25:
        return request.call(effect)
    ending = random.choices(["succeed", "retry", "fail"], [7, 2, 1])[0]
    return request.call(plain, ending, random.random() / 4)


def request_chain(random):
    request = Request("chain", 3)
    request.acknowledge(app.chain(_part(request, random), *[request.call(dependant)] * 2))


def request_join(random):
    """The dependant is enqueued while its upstream jobs may be ending."""
    first = Request("parts", 2)
    parts = first.enqueue([_part(first, random) for _ in range(2)])
    request = Request("join", 1, after=[job.id for job in parts])
    request.enqueue([request.call(dependant, after=parts)])


def request_batch(random):
    request = Request("batch", 6)  # the members, `then` and `always`
    callbacks = {role: request.call(callback) for role, callback in CALLBACKS.items()}
    app.batch([_part(request, random) for _ in range(4)], **callbacks)
    request.acknowledge([])  # asking for the members' ids could fail; their owner finds them


def request_steps(random):
    request = Request("steps", 1)
    request.enqueue([request.call(stepper)])


REQUESTS = [request_chain, request_join, request_batch, request_steps]

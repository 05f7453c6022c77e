"""Chains, diamonds, batches and steps."""

import time

import tarry
from tests.chaos.journal import note
from tests.chaos.work.base import DATABASE, Offer, app, meet, running, step, task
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
        meet("retry", name)
        step(name, "third")
        return name


def _part(offer, random):
    if DATABASE and random.random() < 0.25:
        return offer.call(effect)
    fate = random.choices(["succeed", "retry", "fail"], [7, 2, 1])[0]
    return offer.call(plain, fate, random.random() / 4)


def offer_chain(random):
    offer = Offer("chain", 3)
    offer.acknowledge(app.chain(_part(offer, random), *[offer.call(dependant)] * 2))


def offer_join(random):
    """The dependant is enqueued while its upstream jobs may be ending."""
    first = Offer("parts", 2)
    parts = first.enqueue([_part(first, random) for _ in range(2)])
    offer = Offer("join", 1, after=[job.id for job in parts])
    offer.enqueue([offer.call(dependant, after=parts)])


def offer_batch(random):
    offer = Offer("batch", 6)  # the members, `then` and `always`
    callbacks = {role: offer.call(callback) for role, callback in CALLBACKS.items()}
    app.batch([_part(offer, random) for _ in range(4)], **callbacks)
    offer.acknowledge([])  # asking for the members' ids could fail; their owner finds them


def offer_steps(random):
    offer = Offer("steps", 1)
    offer.enqueue([offer.call(stepper)])


OFFERS = [offer_chain, offer_join, offer_batch, offer_steps]

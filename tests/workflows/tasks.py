"""The order of the guide, for worker processes. Each effect goes to the journal."""

import asyncio
import os
import random
import signal
import time
from dataclasses import dataclass
from datetime import timedelta

import tarry
from tests.support.cluster import note, wait_at

app = tarry.App()


def task(**options):
    return lambda function: app.task(function, name=function.__name__, backoff=0, **options)


@dataclass
class Charge:
    order: int
    key: str


@dataclass
class Receipt:
    charge: Charge
    labels: list[str]
    invoice: str


def effect(event, **fields):
    """A kill can come before it, or between it and its step being stored."""
    time.sleep(random.random() * 0.02)
    note(event, job=tarry.current().id, **fields)
    time.sleep(random.random() * 0.02)


def charge_card(order: int) -> Charge:
    effect("charge", order=order, key=tarry.current().idempotency_key)
    return Charge(order, tarry.current().idempotency_key)


def pack(order: int) -> list[int]:
    effect("pack", order=order)
    return [1, 2, 3]


@task()
def refund(charge: Charge) -> None:
    effect("refund", order=charge.order, key=charge.key)


@task()
def ship(order: int, parcel: int) -> str:
    effect("ship", order=order, parcel=parcel)
    return f"{order}-{parcel}"


@task()
def make_invoice(order: int) -> str:
    effect("invoice", order=order)
    return f"invoice {order}"


CHARGE = tarry.Step("charge", undo=refund)


@task()
def order(order_id: int, patience: float) -> Receipt:
    run = tarry.current()
    charge = run.step(CHARGE, charge_card, order_id)
    if not run.receive("approval", type=bool, timeout=patience):
        raise tarry.Abort("declined")
    parcels = run.step("pack", pack, order_id)
    labels = run.gather("ship", [ship.prepare(order_id, p) for p in parcels])
    invoice = run.call("invoice", make_invoice.prepare(order_id))
    run.sleep("cooling off", timedelta(seconds=0.2))
    return Receipt(charge, labels, invoice)


@task()
async def async_order(order_id: int, patience: float) -> Receipt:
    run = tarry.current()
    charge = await run.astep(CHARGE, charge_card, order_id)
    if not await run.areceive("approval", type=bool, timeout=patience):
        raise tarry.Abort("declined")
    parcels = await run.astep("pack", pack, order_id)
    labels, invoice, _ = await asyncio.gather(
        run.agather("ship", [ship.prepare(order_id, p) for p in parcels]),
        run.acall("invoice", make_invoice.prepare(order_id)),
        run.asleep("cooling off", 0.2),
    )
    return Receipt(charge, labels, invoice)


@task()
def collect() -> list[int]:
    """Its timeouts are so short that they race with the signals."""
    run, taken = tarry.current(), []
    while taken[-1:] != [-1]:
        try:
            taken.append(run.receive("number", type=int, timeout=0.1))
        except tarry.SignalTimeout:
            continue
    return taken[:-1]


@task()
def tiny() -> None:
    pass


@task()
def dies_with_children(count: int) -> int:
    run = tarry.current()
    try:
        return len(run.gather("all", [tiny.prepare()] * count))
    except BaseException:
        if not run._metadata.crashes:  # before the suspension is stored
            note("died")
            os.kill(os.getpid(), signal.SIGKILL)
        raise


@task(timeout=120)
def slow_charge(order_id: int) -> None:
    def charge() -> Charge:
        note("charging", order=order_id)
        wait_at("charged")
        return Charge(order_id, "")

    tarry.current().step(CHARGE, charge)
    time.sleep(120)


@task(timeout=0.5, attempts=1)
def hangs() -> None:
    tarry.current().step("first", int)
    tarry.current().step("stuck", time.sleep, 120)

import asyncio
import json
import uuid
from unittest import mock

import pytest

import tarry
from tarry._brokers.intake import Intake
from tests.support.waiting import until


def message(task="echo", /, **fields):
    return json.dumps({"version": 1, "id": str(uuid.uuid4()), "task": task, **fields}).encode()


def with_option(url, option):
    return f"{url}{'&' if '?' in url else '?'}{option}"


def flood(task, numbers, *args):
    room = asyncio.Semaphore(200)  # or confirming all within one timeout would be a test of speed

    async def send(number):
        async with room:
            return await task.aenqueue(number, *args)

    async def send_all():
        return await asyncio.gather(*map(send, numbers))

    return asyncio.run(send_all())


def backlog(app):
    return sum(app._engine.broker.backlog().values())


def settle(worker):
    """Wait until the broker is empty and nothing is ready or running, as --burst does."""
    until(worker._supervisor.has_drained, 90)


def new_intake(app):
    """The part of a worker that receives messages, for a test to step by hand."""
    feature = app._engine.broker
    return Intake(feature._broker, app._core.store, feature._importer, ["default"])


def refusing_store(app):
    """The store answers reads and heartbeats, and refuses new jobs, as a full Redis does."""
    return mock.patch.object(app._core.store, "insert", side_effect=tarry.StoreUnavailable("full"))


def step_until_refused(intake):
    with pytest.raises(tarry.StoreUnavailable, match="full"):
        until(lambda: intake.step() and False, 60)

import asyncio
import json
import uuid

from tests.support.waiting import until


def message(task="echo", /, **fields):
    return json.dumps({"version": 1, "id": str(uuid.uuid4()), "task": task, **fields}).encode()


def with_option(url, option):
    return f"{url}{'&' if '?' in url else '?'}{option}"


def flood(task, numbers, *args):
    async def send():
        return await asyncio.gather(*(task.aenqueue(number, *args) for number in numbers))

    return asyncio.run(send())


def backlog(app):
    return sum(app._engine.broker.backlog().values())


def settle(worker):
    """Wait until the broker is empty and nothing is ready or running, as --burst does."""
    until(worker._supervisor.has_drained, 90)

import asyncio
import json
import uuid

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

"""What the tests of callables share."""

import asyncio
import functools
from dataclasses import dataclass

from tarry.testing import drain


def run(app, task, /, *args, **kwargs):
    job = task.enqueue(*args, **kwargs)
    drain(app)
    return job.result(timeout=0)


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def session_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("db", *args, **kwargs)

    return wrapper


def leading(session: object, order: int):
    return [str(session), order]


def trailing(order: int, session: object):
    return [str(session), order]


def without_wraps(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Decorator:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


async def double(n: int) -> int:
    await asyncio.sleep(0)
    return n * 2


@dataclass
class Sender:
    host: str

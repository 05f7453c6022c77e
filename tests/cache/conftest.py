import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tarry
from tarry.testing import Clock
from tests.support.waiting import until


@pytest.fixture
def make_app(namespace):
    """Two apps on one store share nothing else, just as two processes do."""
    with contextlib.ExitStack() as stack:

        def make_app(url="memory://", **options):
            app = tarry.App(url, namespace=namespace, **options)
            return stack.enter_context(contextlib.closing(app))

        yield make_app


@pytest.fixture
def memory(make_app):
    return make_app()


@pytest.fixture
def clock(memory):
    return Clock(memory)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(120) as pool:
        yield pool


class Database:
    """What a loader reads. `hold()` stops loads after they have read, until `release()`."""

    def __init__(self):
        self.value, self.error, self.reads = "old", None, []
        self._open = threading.Event()
        self._open.set()
        self.hold, self.release = self._open.clear, self._open.set

    def read(self):
        value, error = self.value, self.error
        self.reads.append(value)
        assert self._open.wait(100)
        if error:
            raise error
        return value

    def sees(self, count):
        until(lambda: len(self.reads) >= count)

    def cached(self, app, ttl=3600, **options):
        @app.cached(ttl, **{"name": "doctors", "early": 0, "jitter": 0} | options)
        def doctors(dept: str = "cardio") -> str:
            return self.read()

        return doctors


@pytest.fixture
def db(threads):
    database = Database()
    yield database
    database.release()

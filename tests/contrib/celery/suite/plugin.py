"""The pytest plugin for one part of Celery's suite."""

import contextlib
import os

import pytest
from celery.contrib.testing import manager, worker

import tarry.contrib.celery  # noqa: F401
from tests.contrib.celery.suite import ports  # noqa: F401
from tests.support.waiting import until

TIMEOUT = 400


def wait_until_idle(self):
    """Celery's own waits a second for the replies of more workers, after each test."""
    self.app.control.purge()
    inspect = self.app.control.inspect(limit=1, timeout=10)
    until(lambda: not any(inspect.active().values()), TIMEOUT)


worker.start_worker = lambda *_, **__: contextlib.nullcontext()
manager.ManagerMixin.wait_until_idle = wait_until_idle


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    number, parts = map(int, os.environ["SUITE_PART"].split("/"))
    items[:] = items[number::parts]
    for item in items:
        item.add_marker(pytest.mark.timeout(TIMEOUT), append=False)

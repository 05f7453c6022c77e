import functools

import pytest

import tarry
from tests.workflows.conftest import clock, log, task  # noqa: F401


@pytest.fixture
def sender(app):
    """A producer on the same store that knows no task."""
    producer = tarry.App("memory://")
    producer._core.opened = app._core.store
    return producer


@pytest.fixture
def worker(cluster):
    return functools.partial(cluster.worker, "tests.sharing.tasks:app")

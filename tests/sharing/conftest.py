import functools

import pytest

from tests.workflows.conftest import clock, log, task  # noqa: F401


@pytest.fixture
def worker(cluster):
    return functools.partial(cluster.worker, "tests.sharing.tasks:app")

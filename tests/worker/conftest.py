import functools

import pytest


@pytest.fixture
def worker(cluster):
    return functools.partial(cluster.worker, "tests.worker.tasks:app")


@pytest.fixture
def send(cluster):
    return cluster.app.send

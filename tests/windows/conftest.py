"""These tests need Windows. On Linux, `make test-wine` runs them under Wine."""

import functools
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]


@pytest.fixture
def worker(cluster):
    return functools.partial(cluster.worker, "tests.windows.tasks:app")


@pytest.fixture
def send(cluster):
    return lambda task, **args: cluster.app.send(f"tests.windows.tasks.{task}", args)

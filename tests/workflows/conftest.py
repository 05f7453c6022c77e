import functools

import pytest

from tarry.testing import Clock


@pytest.fixture
def clock(app):
    return Clock(app)


@pytest.fixture
def task(app):
    """Declares a task under its short name, in place of any earlier one, as a deploy would."""

    def declare(function=None, **options):
        if function is None:
            return functools.partial(declare, **options)
        app._engine.tasks.pop(function.__name__, None)
        return app.task(function, **{"name": function.__name__, "attempts": 1} | options)

    return declare


@pytest.fixture
def log():
    return []


@pytest.fixture
def worker(cluster):
    return functools.partial(cluster.worker, "tests.workflows.tasks:app")

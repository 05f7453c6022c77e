import contextlib

import pytest

from tarry._stores import open_store


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(kind, stack):
    """Starts a server of the test's own. Asking for `kind` lets `--stores` leave the test out."""
    return stack.enter_context


@pytest.fixture
def connect(stack, namespace):
    def connect(url, **options):
        store = open_store(url, **{"namespace": namespace} | options)
        return stack.enter_context(contextlib.closing(store))

    return connect

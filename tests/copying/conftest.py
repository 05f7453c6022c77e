import contextlib

import pytest

import tarry


@pytest.fixture
def open_app():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(tarry.App(*args, **options))
        )


@pytest.fixture
def other(open_app, url, namespace):
    """A second, empty store of the same kind as `app`."""
    return open_app(url, namespace=f"{namespace}b")

import pytest

import tarry
from tarry.testing import Clock


@pytest.fixture
def local():
    """For what no store can affect."""
    return tarry.App("memory://")


@pytest.fixture
def clock(local):
    return Clock(local)

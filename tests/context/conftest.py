import pytest

import tarry


@pytest.fixture
def local():
    """For what no store can affect."""
    return tarry.App("memory://")

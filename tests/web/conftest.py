import pytest

from tests.web.support import client_of


@pytest.fixture
def client(app):
    with client_of(app) as client:
        yield client

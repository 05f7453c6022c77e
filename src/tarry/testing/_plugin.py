"""The pytest plugin. Name the app with `tarry_app = "module:app"` in pytest's settings."""

import os
from collections.abc import Iterator

import pytest

from tarry._app import App
from tarry._loading import load_app
from tarry.testing import Clock, inline, isolated


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("tarry_app", "the tarry app that its fixtures use, as module:app")


@pytest.fixture
def tarry_app(request: pytest.FixtureRequest) -> Iterator[App]:
    """Your app, on an empty store in memory."""
    spec = request.config.getini("tarry_app") or os.environ.get("TARRY_APP")
    if not spec:
        pytest.fail('set tarry_app = "module:app" in the pytest settings', pytrace=False)
    with isolated(load_app(spec)) as app:
        yield app


@pytest.fixture
def tarry_inline(tarry_app: App) -> Iterator[App]:
    """Like `tarry_app`, with jobs run as they are enqueued."""
    with inline(tarry_app):
        yield tarry_app


@pytest.fixture
def tarry_clock(tarry_app: App) -> Clock:
    """The clock of `tarry_app`'s store."""
    return Clock(tarry_app)

"""The pytest plugin. Name the app with `tarry_app = "module:app"` in pytest's settings."""

import os
import sys
from collections.abc import Iterator

import pytest

from tarry._app import App
from tarry._core import test_scopes
from tarry._loading import load_app
from tarry.testing import Clock, inline, isolated


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("tarry_app", "the tarry app that its fixtures use, as module:app")


def _scope() -> Iterator[None]:
    test_scopes.enter()
    yield
    test_scopes.leave()


# Django's app moves to a store in memory by itself. These keep each test's jobs out of the next.
_tarry_module_scope = pytest.fixture(_scope, scope="module", autouse=True, name="_tarry_module")
_tarry_class_scope = pytest.fixture(_scope, scope="class", autouse=True, name="_tarry_class")
_tarry_test_scope = pytest.fixture(_scope, autouse=True, name="_tarry_test")


@pytest.fixture
def tarry_app(request: pytest.FixtureRequest) -> Iterator[App]:
    """Your app, on an empty store in memory. In a Django project it needs no setting."""
    spec = request.config.getini("tarry_app") or os.environ.get("TARRY_APP")
    if not spec and "tarry.contrib.django.apps" in sys.modules:
        spec = "tarry.contrib.django.worker:app"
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

"""Fixtures that run a test once per store. `--stores sqlite,redis` narrows the choice.

A test that uses `url`, `store` or `app` runs on every store. `@pytest.mark.stores(...)` names
the ones it applies to, or a group: "shared" (other processes can open it) or "server".
"""

import contextlib
import os
import signal
import uuid

import pytest

import tarry
from tarry._stores import open_store
from tests.support import backends
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.server import Missing

GROUPS = {
    "shared": [name for name in backends.NAMES if name != "memory"],
    "server": [name for name in backends.NAMES if name not in backends.EMBEDDED],
}


def pytest_addoption(parser):
    parser.addoption("--stores", default=",".join(backends.NAMES), help="stores to test on")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and every process that it starts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "stores(*names): the stores that a test applies to")
    config.addinivalue_line("markers", "on_store: set on every test that runs once per store")


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("stores")
        names = [n for arg in mark.args for n in GROUPS.get(arg, [arg])] if mark else backends.NAMES
        metafunc.parametrize("kind", [pytest.param(n, marks=pytest.mark.on_store) for n in names])


def pytest_collection_modifyitems(config, items):
    chosen = set(config.getoption("stores").split(","))
    if unknown := chosen - set(backends.NAMES):
        raise pytest.UsageError(f"unknown stores {sorted(unknown)}; there are {backends.NAMES}")

    def wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return "kind" not in params or params["kind"] in chosen

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Missing):
        report.outcome, report.longrepr = "skipped", (*report.location[:2], str(call.excinfo.value))
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip fails in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def running_backends():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def backend(kind, running_backends):
    """The store's server, shared by all tests. A test that kills it gets it started again."""
    if kind in backends.EMBEDDED:
        with backends.backend(kind) as embedded:
            yield embedded
        return
    stack, running = running_backends
    if kind not in running:
        running[kind] = stack.enter_context(backends.backend(kind))
    yield running[kind]
    if running[kind].process.poll() is not None:
        running[kind].start()


@pytest.fixture
def url(backend):
    return backend.url


@pytest.fixture
def namespace():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def store(url, namespace):
    with contextlib.closing(open_store(url, namespace=namespace)) as store:
        yield store


@pytest.fixture
def proxy(backend):
    """A faulty network in front of the server: connect to `proxy.route(url)`."""
    with Proxy(backend.port) as proxy:
        yield proxy


@pytest.fixture
def app(url, namespace):
    with contextlib.closing(tarry.App(url, namespace=namespace)) as app:
        yield app


@pytest.fixture
def cluster(url, namespace, tmp_path):
    with Cluster(url, namespace, tmp_path) as cluster:
        yield cluster

"""A test that uses `server` runs on RabbitMQ and on Kafka.

Kafka is librdkafka's mock cluster, unless $TARRY_TEST_KAFKA is the URL of a real one, which must
create topics on first use.
"""

import contextlib
import os
from pathlib import Path

import pytest

import tarry
from tests.brokers.servers import Kafka, MockKafka, RabbitMQ

HERE = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One runner owns each broker, so that it is started once."""
    for item in items:
        if item.path.is_relative_to(HERE):
            params = item.callspec.params if hasattr(item, "callspec") else {}
            for name in {params.get("server"), *item.fixturenames} & {"rabbitmq", "kafka"}:
                item.add_marker(pytest.mark.xdist_group(name))
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def rabbitmq():
    with RabbitMQ() as node:
        yield node


@pytest.fixture(scope="session")
def kafka():
    url = os.environ.get("TARRY_TEST_KAFKA")
    with contextlib.nullcontext(Kafka(url)) if url else MockKafka() as cluster:
        yield cluster


@pytest.fixture(params=["rabbitmq", "kafka"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def connect(tmp_path, namespace):
    """Makes apps that share one SQLite store, each with a task `echo` that notes its runs."""
    with contextlib.ExitStack() as stack:

        def make(broker, url=f"sqlite:///{tmp_path}/store.db", **options):
            app = tarry.App(url, namespace=namespace, broker=broker, **options)
            stack.callback(app.close)
            app.ran = []

            @app.task(name="echo", via="broker")
            def echo(number: int, padding: str = "") -> int:
                app.ran.append(number)
                return number

            app.echo = echo
            return app

        yield make


@pytest.fixture
def app(connect, server):
    return connect(server.url)


@pytest.fixture
def name(namespace):
    """Of the default queue, at the broker."""
    return f"tarry.{namespace}.default"

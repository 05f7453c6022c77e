import contextlib
import json
import uuid
from typing import Any, NamedTuple

import pytest
from celery import Celery

from tarry.contrib.celery import app_of
from tests.contrib.celery.project import build
from tests.support import backends, shared_servers
from tests.support.cluster import Cluster

WORKER = "tests.contrib.celery.worker"


class Site(NamedTuple):
    """The project on one store, from the side of its producer."""

    celery: Any
    cluster: Cluster

    def __getattr__(self, name):
        return self.celery.tasks[name]

    def job(self, result):
        return self.cluster.app.job(key=result.id)

    def start_worker(self, *flags, processes=2, **settings):
        env = {"TEST_SETTINGS": json.dumps(settings)}
        return self.cluster.worker(WORKER, *flags, processes=processes, env=env)


@contextlib.contextmanager
def open_site(cluster):
    celery = build(cluster.url, cluster.env["TARRY_NAMESPACE"])
    with contextlib.closing(app_of(celery)), celery:
        yield Site(celery, cluster)


@pytest.fixture(autouse=True)
def no_default_broker():
    """Celery falls back on its current app, and that would use RabbitMQ's standard port."""
    fallback = Celery(broker="memory://")
    fallback.set_default()


@pytest.fixture
def site(cluster):
    """With no worker."""
    with open_site(cluster) as site:
        yield site


@pytest.fixture(scope="module")
def running_sites(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        sites = {}

        def get(kind):
            if kind not in sites:
                own = kind in backends.EMBEDDED
                server = stack.enter_context(backends.backend(kind)) if own else None
                url = (server or shared_servers.get(kind)).url
                folder, namespace = tmp_path_factory.mktemp(kind), f"t{uuid.uuid4().hex[:12]}"
                cluster = stack.enter_context(Cluster(url, namespace, folder))
                sites[kind] = stack.enter_context(open_site(cluster))
                sites[kind].start_worker()
                cluster.sees("worker_ready")
                cluster.sees("worker_process_init", 2)
            return sites[kind]

        yield get


@pytest.fixture
def live(kind, running_sites):
    """With a worker of two processes, which the tests of one file share."""
    site = running_sites(kind)
    yield site
    print(site.cluster.report())


@pytest.fixture
def gate(live):
    name = uuid.uuid4().hex
    yield name
    live.cluster.open(name)

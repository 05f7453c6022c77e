"""What a worker spends on a backlog. Time is virtual, so the counts are the same on any machine."""

import contextlib
from functools import partial

import pytest

import tarry
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor.children import Role
from tarry._worker.supervisor.supervisor import Supervisor
from tests.simulation.children import SimulatedChild
from tests.simulation.kernel import Kernel, Process, SimulatedPeriodic
from tests.simulation.network import Network, RemoteStore
from tests.support.jobs import totals

pytestmark = pytest.mark.logic


class Worker:
    """One worker with 8 slots, and no faults."""

    def __init__(self):
        self.kernel, self.process, self.children = Kernel(1), Process("worker"), []
        self.network = Network(self.kernel)
        self.app = tarry.App("memory://")
        self.app._core.opened, self.app._engine.clock = self.network.store, self.kernel
        self.nap = self.app.task(lambda seconds: self.kernel.sleep(seconds), name="nap")

    def run(self, seconds):
        engine = self.app._engine

        def spawn(*args):
            self.children.append(SimulatedChild(engine, self.process, *args))
            return self.children[-1]

        self.app._core.opened = RemoteStore(self.network, self.process)
        settings = WorkerSettings(processes=1, threads=8, max_memory=0)
        periodic = partial(SimulatedPeriodic, self.process)
        supervisor = Supervisor(engine, settings, None, spawn=spawn, periodic=periodic)
        self.kernel.spawn(self.process, supervisor.start)
        self.kernel.run(seconds)
        self.app._core.opened = self.network.store
        return totals(self.app)

    def isolated_children(self):
        return sum(child.role is Role.ISOLATED for child in self.children)


@pytest.fixture
def worker():
    worker = Worker()
    with contextlib.closing(worker.network.store), contextlib.closing(worker.kernel):
        yield worker


def test_short_timed_jobs_are_claimed_in_batches_and_share_one_process(worker):
    worker.app.enqueue_many([worker.nap.using(timeout=60).prepare(0)] * 1000)
    assert worker.run(6) == {"succeeded": 1000}
    assert worker.isolated_children() == 1
    assert worker.network.requests["claim_many"] < 50


def test_long_timed_jobs_get_a_process_for_each_slot(worker):
    worker.app.enqueue_many([worker.nap.using(timeout=60).prepare(30)] * 20)
    assert worker.run(15) == {"running": 8, "ready": 12}
    assert worker.isolated_children() == 8


def test_a_long_timed_job_does_not_turn_off_prefetch(worker):
    worker.nap.using(timeout=600).enqueue(500)
    worker.app.enqueue_many([worker.nap.prepare(0)] * 1000)
    assert worker.run(6) == {"running": 1, "succeeded": 1000}
    assert worker.network.requests["claim_many"] < 20


@pytest.mark.parametrize("limit", [8, 16, tarry.Limit(2, per="key")], ids=["8", "16", "per key"])
def test_jobs_under_a_limit_return_to_handoffs_after_a_claim(worker, limit, monkeypatch):
    def request(process, name, *args, send=worker.network.request, **kwargs):
        worker.kernel.sleep(0.02 if name == "transact" else 0.01)  # two round trips, or one
        return send(process, name, *args, **kwargs)

    @worker.app.task(name="limited", concurrency=limit)
    def limited(key: int):
        worker.kernel.sleep(worker.kernel.random.random() * 0.001)

    monkeypatch.setattr(worker.network, "request", request)
    worker.app.enqueue_many([limited.prepare(number % 6) for number in range(1000)])
    assert worker.run(15) == {"succeeded": 1000}
    assert worker.network.requests["claim_many"] < 20

"""One run of the simulation: its processes, its faults, and the wait until every job has ended."""

import contextlib
import logging
import random
from functools import partial
from unittest import mock

import tarry
from tarry._core import ids
from tarry._stores.contract import State
from tarry._worker.settings import WorkerSettings
from tarry._worker.supervisor.supervisor import Supervisor
from tests.simulation import workload
from tests.simulation.checks import Checks
from tests.simulation.children import SimulatedChild
from tests.simulation.kernel import Kernel, Process, SimulatedPeriodic
from tests.simulation.network import EPOCH, Network, RemoteStore

LEASE = 3.0
BUSY_FOR = 6  # producers and faults are active for this long
TIME_TO_FINISH = 60  # after that, every job must end within this time
ENQUEUES = 8  # for each producer


class World:
    def __init__(self, seed):
        self.kernel = kernel = Kernel(seed)
        self.random, self.network = kernel.random, Network(kernel)
        self.checks = Checks(kernel, self.network.store)
        self.has_faults = seed % 5 != 0
        # Without faults it runs for longer, because a repair needs two passes of the check.
        self._busy_for = BUSY_FOR if self.has_faults else 2 * BUSY_FOR
        self.apps, self.workers, self.children = [], [], []
        self._operator = Process("operator")

    def _app(self, process):
        app = tarry.App("memory://")
        app._core.opened, app._engine.clock = RemoteStore(self.network, process), self.kernel
        self.apps.append(app)
        return app, workload.declare(app, self.kernel, self.checks)

    def _produce(self, process):
        app, tasks = self._app(process)
        for _ in range(ENQUEUES):
            self.kernel.sleep(self.random.random() * 1.6 * self._busy_for / ENQUEUES)
            with contextlib.suppress(tarry.StoreUnavailable):
                jobs = self.random.choice(workload.ENQUEUES)(app, tasks, self.random.choice)
                self.checks.confirmed.append([job.id for job in jobs])
                if jobs and self.random.random() < 0.15:
                    self.kernel.sleep(self.random.random() * 0.2)
                    self.random.choice(jobs).cancel(kill=self.random.random() < 0.5)

    def _start_worker(self, burst=False, after=0.0):
        process = Process(f"worker {len(self.workers)}")
        process.stop_asked = False
        self.workers.append(process)
        self.kernel.spawn(process, partial(self._work, process, burst), after)

    def _work(self, process, burst):
        engine = self._app(process)[0]._engine

        def spawn(*args):
            self.children.append(child := SimulatedChild(engine, process, *args))
            return child

        settings = WorkerSettings(threads=4, lease=LEASE, grace=0.5, max_memory=0)
        periodic = partial(SimulatedPeriodic, process)
        supervisor = Supervisor(engine, settings, None, spawn=spawn, periodic=periodic)
        supervisor.start()
        while not process.stop_asked:
            self.kernel.sleep(0.3)
            with contextlib.suppress(tarry.StoreUnavailable):
                process.stop_asked |= burst and supervisor.has_drained()
        supervisor.stop()
        process.killed = True

    def _inject_faults(self):
        network, choice = self.network, self.random.choice
        network.lost_replies = choice([0, 0.01, 0.05])
        network.lost_notifications = choice([0, 0.3, 1])
        faults = [
            self._kill, self._stop, self._pause, self._cut_off, self._outage, self._crash_child,
            self._step_clock, lambda _: self._start_worker(burst=True),
        ]  # fmt: skip
        for _ in range(3):
            self.kernel.sleep(self.random.random() * BUSY_FOR / 3)
            choice(faults)(choice([worker for worker in self.workers if not worker.dead]))

    def _until(self):
        """When a fault that starts now ends: within the lease, or well after it."""
        return self.kernel.now() + self.random.choice([0.5, 2 * LEASE])

    def _kill(self, worker):
        worker.killed = True
        self._start_worker(after=self.random.random())

    def _stop(self, worker):
        worker.stop_asked = True
        self._start_worker(after=self.random.random())

    def _pause(self, worker):
        worker.paused_until = self._until()
        self.checks.disturbed.append((self.kernel.now(), worker.paused_until))

    def _cut_off(self, worker):
        worker.cut_off_until = self._until()

    def _outage(self, _):
        self.network.down_until = self._until()

    def _crash_child(self, _):
        if children := [child for child in self.children if not child.process.dead]:
            self.random.choice(children).crash()

    def _step_clock(self, _):
        step = self.random.choice([-3600, -2, 2, 3600])
        self.network.clock_offset += step
        self.checks.disturbed.append((self.kernel.now(), self.kernel.now()))

        def keep_delays(tx):  # a delayed job is documented to be late, and need not be waited for
            for row in tx.jobs.values():
                row.run_at += min(step, 0)
                tx.save(row)

        delayed = [row.id for row in self.checks.rows(state=State.SCHEDULED)]
        self.network.store.transact(keep_delays, jobs=delayed)
        timed = [
            r.task == "order" or b"order_delay" in r.metadata for r in self.checks.unfinished()
        ]
        if step == -3600 and any(timed):
            self.kernel.spawn(self._operator, self._undo_clock_step, 3)

    def _undo_clock_step(self):
        """A workflow's timeout or an ordered job's delay would end an hour late too."""
        self.network.clock_offset += 3600
        self.checks.disturbed.append((self.kernel.now(), self.kernel.now()))

    def _finish(self, queues):
        def left():
            return [row for row in self.checks.unfinished() if row.queue in queues]

        deadline = self.kernel.now() + TIME_TO_FINISH
        while left() and self.kernel.now() < deadline:
            self.kernel.run(0.5)
        stuck = [(row.task, row.state.value, row.wait_queue, row.id) for row in left()]
        self.checks.require("every job ends", not stuck, stuck[:3])

    def run(self):
        kernel, checks = self.kernel, self.checks
        checks.app.queue(workload.IDLE_QUEUE).pause()
        for _ in range(2):
            self._start_worker()
        producers = [Process(f"producer {n}") for n in range(2)]
        threads = [kernel.spawn(p, partial(self._produce, p)) for p in producers]
        if self.has_faults:
            kernel.spawn(self._operator, self._inject_faults)
        kernel.run(self._busy_for)
        while any(threads):
            kernel.run(0.5)
        self.network.lost_replies = 0
        self._finish({"default"})
        checks.app.queue(workload.IDLE_QUEUE).resume()
        self._finish({"default", workload.IDLE_QUEUE})
        checks.at_the_end(self.has_faults)
        if not self.has_faults:
            repairs = sum(app._engine.repairs for app in self.apps)
            checks.require("without faults there are no repairs", not repairs, repairs)


def simulate(seed):
    """Run one seed. Return its `Checks`, and a digest of everything that the store was asked."""
    world, log = World(seed), logging.getLogger("tarry")
    random.seed(seed)  # for the jitter of backoffs
    with contextlib.ExitStack() as stack:
        for name, stand_in in {
            "os.urandom": random.Random(seed).randbytes,
            "os.getpid": lambda: 1,
            "os.cpu_count": lambda: 2,
            # The tasks capture the whole world, and recording that would be most of a run's time.
            "tarry._core.callables.declaration._MAX_VALUES": 1,
            "tarry._core.ids.time_ns": lambda: int((EPOCH + world.kernel.now()) * 1e9),
        }.items():
            stack.enter_context(mock.patch(name, stand_in))
        ids.new_id.__self__.after_fork()  # forget the time of the last run
        stack.enter_context(mock.patch.object(log, "handlers", [world.checks]))
        stack.callback(world.network.store.close)
        stack.callback(world.kernel.close)
        stack.callback(lambda: setattr(world.checks, "require", lambda *_: None))
        world.run()
    return world.checks, world.network.trace.hexdigest()

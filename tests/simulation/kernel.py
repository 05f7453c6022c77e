"""Virtual time, and simulated threads that take turns in one real thread."""

import heapq
import itertools
import random

import greenlet

from tarry._worker.supervisor.scheduler import Periodic


class Process:
    """A group of simulated threads that pause and die together, and with their parent."""

    def __init__(self, name, parent=None):
        self.name, self.parent = name, parent
        self.killed = False
        self.paused_until = 0.0
        self.cut_off_until = 0.0

    @property
    def dead(self):
        return self.killed or bool(self.parent and self.parent.dead)

    @property
    def root(self):
        return self.parent.root if self.parent else self


class Thread(greenlet.greenlet):
    process = None
    wakeup = None  # the number of the one event that may resume it


class Kernel:
    """It also serves as the engine's clock: `now` and `sleep` use virtual time."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._time = 1000.0
        self._events = []
        self._numbers = itertools.count()
        self._threads = []
        self._main = greenlet.getcurrent()

    def now(self):
        return self._time

    def sleep(self, seconds):
        self.resume(greenlet.getcurrent(), seconds)
        self._main.switch()

    def resume(self, thread, after=0.0):
        """Resume a sleeping thread at another time than it asked for."""
        thread.wakeup = number = next(self._numbers)
        # Like a real timer, it is always a little late, which also shuffles simultaneous events.
        at = self._time + after + self.random.random() * 1e-4
        heapq.heappush(self._events, (at, number, thread))

    def spawn(self, process, function, after=0.0):
        thread = Thread(function, self._main)
        thread.process = process
        self._threads.append(thread)
        self.resume(thread, after)
        return thread

    def run(self, seconds):
        end = self._time + seconds
        while self._events and self._events[0][0] <= end:
            at, number, thread = heapq.heappop(self._events)
            if number != thread.wakeup or thread.process.dead:
                continue
            self._time = at
            if (pause := thread.process.root.paused_until - at) > 0:
                self.resume(thread, pause)
            else:
                thread.switch()
        self._time = end

    def close(self):
        for thread in self._threads:
            while thread:  # a job can catch the exception and sleep again
                thread.throw()


class SimulatedPeriodic(Periodic):
    def __init__(self, process, task, kernel, store_reached_at):
        super().__init__(task, kernel, store_reached_at)
        self._process, self._kernel = process, kernel
        self._thread = None
        self._woken = self._stopped = self._may_wake = False

    def start(self):
        self._thread = self._kernel.spawn(self._process, self._run)

    def wake(self, _message=""):
        self._woken = True
        if self._may_wake:
            self._may_wake = False
            self._kernel.resume(self._thread)

    def stop(self):
        self._stopped = True
        self.wake()

    def join(self, timeout):
        deadline = self._kernel.now() + timeout
        while self._thread and self._kernel.now() < deadline:
            self._kernel.sleep(0.02)

    def _run(self):
        while not self._stopped:
            self._woken = False
            pause, may_wake = self.run_once()
            self._may_wake = may_wake
            self._kernel.sleep(0 if may_wake and self._woken else max(pause, 0))
            self._may_wake = False
        if self.task.close:
            self.task.close()

"""A worker's child process, with simulated threads in place of real ones."""

import itertools
from collections import deque
from contextvars import Context
from functools import partial

import greenlet

from tarry._jobs.api.run import Run
from tarry._jobs.runtime.execute import execute
from tarry._jobs.runtime.outcome import Outcome
from tarry._worker.child.runner import RELEASE_UNSTARTED_AFTER
from tarry._worker.protocol import Ready, Replies, Report, Requests, Start, Started
from tarry._worker.supervisor.children import Child, Role
from tests.simulation.kernel import Process


class SimulatedChild(Child):
    def __init__(self, engine, worker, role, slots, on_event, on_exit):
        super().__init__(role, engine.clock)
        self._engine, self._kernel, self._free = engine, engine.clock, slots
        self._report, self._on_exit = partial(on_event, self), on_exit
        self._pending, self._runs = deque(), {}
        self._numbers, self._asking, self._replies = itertools.count(), {}, {}
        self.process = Process("child", worker)
        self.process.crash = self.crash
        importing = self._kernel.random.choice([0.05, 0.3, 1.5])
        self._kernel.spawn(self.process, lambda: self._report(Ready(list(engine.tasks))), importing)

    def send(self, command):
        self._kernel.spawn(self.process, partial(self._handle, command))

    def kill(self):
        self.retiring, self.killed_at = True, self.killed_at or self._kernel.now()
        self.crash()

    def crash(self):
        if not self.process.killed:
            self.process.killed = True
            self._kernel.spawn(self.process.parent, partial(self._on_exit, self, "was killed"))

    def _handle(self, command):
        if isinstance(command, Start):
            self._pending += [(job, command.token) for job in command.jobs]
            for _ in range(min(self._free, len(self._pending))):
                self._free -= 1
                self._kernel.spawn(self.process, self._run_pending)
            self._kernel.sleep(RELEASE_UNSTARTED_AFTER)
            for job in command.jobs:
                if (job, command.token) in self._pending:
                    self._pending.remove((job, command.token))
                    self._report(Report([], [Outcome.unstarted(job.id, command.token)], []))
        elif isinstance(command, Replies):
            for reply in command.items:
                self._replies[reply.number] = reply
                self._kernel.resume(self._asking.pop(reply.number))
        elif run := self._runs.get((command.id, command.token)):
            run._cancelled = True

    def ask(self, request):
        number = next(self._numbers)
        self._asking[number] = greenlet.getcurrent()
        self._report(Requests([(number, request)]))
        self._kernel.sleep(1e9)  # until the reply
        return self._replies.pop(number).unwrap()

    def _progress(self, run, reached):
        self._report(Report([], [], [(run.id, run._token, reached)]))

    def _run_pending(self):
        while self._pending:
            job, token = self._pending.popleft()
            run = self._runs[job.id, token] = Run(self._engine, job, token, self._progress)
            run._link = self
            if run._timeout or self.role is Role.ISOLATED:
                self._report(Started(job.id, token, run._timeout, is_async=False))
            outcome = Context().run(execute, run)
            self._kernel.sleep(0)  # a process that has been killed reports nothing
            del self._runs[job.id, token]
            failed = isinstance(outcome, Outcome)
            self._report(Report([] if failed else [outcome], [outcome] if failed else [], []))
        self._free += 1

"""A worker's child process, with simulated threads in place of real ones."""

import itertools
from collections import deque
from contextvars import Context
from copy import copy

import greenlet

from tarry._jobs.api.run import Run
from tarry._jobs.runtime.execute import execute
from tarry._jobs.runtime.outcome import Outcome
from tarry._worker.child.log_outbox import LogOutbox
from tarry._worker.child.runner import RELEASE_UNSTARTED_AFTER
from tarry._worker.protocol import Ready, Replies, Report, Requests, Start, Started, merge
from tarry._worker.supervisor.children import Child, Role
from tests.simulation.kernel import Process


class SimulatedChild(Child):
    def __init__(self, engine, worker, role, slots, on_event, on_exit):
        super().__init__(role, slots, engine.clock)
        self._engine, self._kernel = engine, engine.clock
        self._on_event, self._on_exit = on_event, on_exit
        self._is_isolated = role is Role.ISOLATED
        self._commands, self._events, self._permits = deque(), [], deque()
        self._pending, self._runs, self._busy, self._allowed = deque(), {}, 0, slots
        self._numbers, self._asking, self._replies = itertools.count(), {}, {}
        self._if_slow, self._logs = {}, LogOutbox()
        self.process = Process("child", worker)
        self.process.crash = self.crash
        importing = self._kernel.random.choice([0.05, 0.3, 1.5])
        self._kernel.spawn(self.process, lambda: self._report(Ready(list(engine.tasks))), importing)

    def send(self, command):
        if self._is_isolated and isinstance(command, Start):
            self._permits += command.jobs
        self._commands.append(command)
        self._kernel.spawn(self.process, lambda: self._handle(self._commands.popleft()))

    def revoke(self):
        count = len(self._permits)
        self._permits.clear()
        return count

    def kill(self):
        self.retiring, self.killed_at = True, self.killed_at or self._kernel.now()
        self.crash()

    def crash(self):
        if not self.process.killed:
            self.process.killed = True
            self._kernel.spawn(self.process.parent, self._exit)

    def _exit(self):
        self._read_events()
        self._on_exit(self, "was killed")

    def _report(self, event):
        """The events of an isolated child wait in its socket for a moment."""
        self._events.append(event)
        if not self._is_isolated:
            self._read_events()
        elif len(self._events) == 1:
            late = self._kernel.random.random() * 0.004
            self._kernel.spawn(self.process.parent, self._read_events, late)

    def _read_events(self):
        events, self._events = self._events, []
        for event in merge(events):
            self._on_event(self, event)

    def _handle(self, command):
        if isinstance(command, Start):
            self._pending += [(job, command.token) for job in command.jobs]
            self._allowed = command.slots
            for _ in range(min(self._allowed - self._busy, len(self._pending))):
                self._busy += 1
                self._kernel.spawn(self.process, self._run_pending)
            if not self._is_isolated:
                self._release_unstarted(command)
        elif isinstance(command, Replies):
            for reply in command.items:
                if asking := self._asking.pop(reply.number, None):
                    self._replies[reply.number] = reply
                    self._kernel.resume(asking)
        elif run := self._runs.get((command.id, command.token)):
            run._cancelled = True

    def _release_unstarted(self, start):
        self._kernel.sleep(RELEASE_UNSTARTED_AFTER)
        for job in start.jobs:
            if (job, start.token) in self._pending:
                self._pending.remove((job, start.token))
                self._report(Report([], [Outcome.unstarted(job.id, start.token)], []))

    def ask(self, request):
        number = next(self._numbers)
        self._asking[number] = greenlet.getcurrent()
        self._report(Requests([(number, request)]))
        self._kernel.sleep(1e9)  # until the reply
        return self._replies.pop(number).unwrap()

    def tell_if_slow(self, key, request):
        def tell():
            if self._if_slow.pop(key, None):
                self._report(Requests([(next(self._numbers), request())]))

        self._if_slow[key] = request
        self._kernel.spawn(self.process, tell, 0.1)

    def forget(self, key):
        self._if_slow.pop(key, None)

    def _progress(self, run, reached):
        self._report(Report([], [], [(run.id, run._token, reached)]))

    def _log(self, run, entry):
        self._logs.add(run, entry)
        self._report(Report([], [], [], logs=self._logs.take()))

    def _run_pending(self):
        while self._pending and self._busy <= self._allowed:
            job, token = self._pending.popleft()
            if not self._is_isolated or self._take_permit(job):
                self._run(job, token)
        self._busy -= 1

    def _take_permit(self, job):
        return self._permits and self._permits[0] is job and self._permits.popleft()

    def _run(self, job, token):
        job = copy(job)  # as if it were sent, since the supervisor goes on changing its own
        run = self._runs[job.id, token] = Run(self._engine, job, token, self._progress)
        run._link, run._on_log, began = self, self._log, self._kernel.now()
        if run._timeout or self._is_isolated:
            self._report(Started(job.id, token, run._timeout, is_async=False))
        outcome = Context().run(execute, run)
        self._kernel.sleep(0)  # a process that has been killed reports nothing
        del self._runs[job.id, token]
        report = Report([], [], [], [(job.task, self._kernel.now() - began)] * self._is_isolated)
        (report.outcomes if isinstance(outcome, Outcome) else report.successes).append(outcome)
        self._report(report)

"""Running jobs one after another in a process that the supervisor may kill at any moment.

Each outcome is sent before the next job's permit is taken. So the supervisor can tell from the
permits alone which job is running, and a kill loses the work of no other job.
"""

from collections.abc import Callable
from time import monotonic

from tarry._jobs.api.run import Run
from tarry._jobs.runtime.outcome import Outcome
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Success
from tarry._worker.child.main_thread import MainThreadRunner
from tarry._worker.platform.permits import PermitTaker
from tarry._worker.protocol import Event, Report


class IsolatedRunner(MainThreadRunner):
    releases_unstarted = False  # the supervisor takes jobs back by their permits

    def __init__(self, engine: Engine, send: Callable[[Event], None], permits: PermitTaker) -> None:
        super().__init__(engine, send)
        self._permits = permits
        self._awaits_kill = False
        self._started_at = 0.0

    def _may_start(self) -> bool:
        self._started_at = monotonic()
        return not self._awaits_kill and self._permits.take()

    def _run_sync_jobs(self, run: Run | None) -> None:
        self._started_at = monotonic()  # leave out the time that it took to wake this thread
        super()._run_sync_jobs(run)

    def _report(self, run: Run, outcome: Success | Outcome) -> None:
        report = Report([], [], [], [(run._job.task, monotonic() - self._started_at)])
        if isinstance(outcome, Success):
            report.successes.append(outcome)
        else:
            report.outcomes.append(outcome)
            # The supervisor kills this process, to end the job's threads and programs.
            self._awaits_kill = outcome.ran_out_of_time
        if run._last_in_process:
            report.retiring = self._awaits_kill = True
        with self._sending:
            if self._progress:
                report.progress = self._take_progress()
            if self._logs.unsent:
                report.logs = self._logs.take()
            self._send(report)

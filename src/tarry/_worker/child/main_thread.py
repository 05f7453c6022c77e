"""Running one job at a time on a child's main thread, which is the only one that gets signals."""

import _signal  # type: ignore[import-not-found]
import asyncio
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from tarry._jobs.api.run import Run
from tarry._jobs.runtime.outcome import Outcome
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Success
from tarry._worker.child.event_loop import new_job_loop
from tarry._worker.child.runner import Runner
from tarry._worker.protocol import Command, Event


class MainThreadRunner(Runner):
    """The main thread runs the event loop, and leaves it to run a sync job."""

    runs_alone = True

    def __init__(self, engine: Engine, send: Callable[[Event], None]) -> None:
        super().__init__(engine, 1, send, new_job_loop())
        self._loop_is_used = False
        self._helper: threading.Thread | None = None

    def serve(self, commands: Iterable[Command]) -> None:
        """Run jobs until there are no more commands."""
        self._handlers = {n: _signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)}
        threading.Thread(target=self._read, args=[commands], name="tarry commands").start()
        while True:
            self._run_loop_until(lambda: not self._for_threads.empty())
            if (run := self._for_threads.get()) is None:
                return
            if self._loop_is_used:  # the job may use a client that an async `on_start` opened
                self._running_loop()
            self._run_sync_jobs(run)
            self._take_loop_back()

    def _done(self, run: Run, outcome: Success | Outcome) -> None:
        # What one job has set must not kill the process during the next.
        if sys.platform != "win32":
            signal.alarm(0)
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)  # `signal` adds conversions that cost more than a job
        super()._done(run, outcome)

    def _read(self, commands: Iterable[Command]) -> None:
        try:
            for command in commands:
                self.handle_command(command)
        finally:
            self._for_threads.put(None)
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _dispatch(self, run: Run) -> bool:
        if run._task.is_async:
            self._loop_is_used = True
            self._loop.call_soon_threadsafe(self._start_when_on_main_thread, run)
        else:
            self._for_threads.put(run)
            self._loop.call_soon_threadsafe(self._loop.stop)
        return True

    def _start_when_on_main_thread(self, run: Run) -> None:
        if threading.current_thread() is threading.main_thread():
            self._start_task(run)
        else:  # a sync job has just ended, and the main thread is about to take the loop back
            self._loop.call_soon(self._start_when_on_main_thread, run)

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._loop_is_used = True
        task = self._loop.create_task(coroutine)
        task.add_done_callback(lambda _: self._loop.stop())
        self._run_loop_until(task.done)
        task.result()

    def _run_loop_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            # A task that a job started can raise these. The job gets them when it awaits the task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        """Run the loop on another thread, while a sync job has the main thread."""
        self._loop_is_used = True
        if self._helper is None:
            self._helper = threading.Thread(
                target=self._run_loop_until, args=[lambda: self._helper is None], daemon=True
            )
            self._helper.start()
        return self._loop

    def _take_loop_back(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            self._loop.call_soon_threadsafe(self._loop.stop)
            helper.join()

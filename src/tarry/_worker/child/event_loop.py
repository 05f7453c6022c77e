"""The event loop of a child's async jobs, which knows the programs that each job started."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

from tarry._jobs.api.run import CURRENT, Run
from tarry._worker.platform import system
from tarry._worker.platform.descendants import kill_tree


def new_job_loop() -> "JobLoop":
    combined: type[JobLoop] = type("JobLoop", (JobLoop, system.loop_class()), {})
    return combined()


def start_job_loop() -> "JobLoop":
    """Return a loop that runs on a new thread."""
    made: Future[JobLoop] = Future()

    def serve() -> None:
        # On this thread: on the main one, a Windows loop would take over the program's signals.
        try:
            loop = new_job_loop()
        except BaseException as error:
            made.set_exception(error)
        else:
            made.set_result(loop)
            loop._serve()

    threading.Thread(target=serve, name="tarry async jobs", daemon=True).start()
    return made.result()


class JobLoop(asyncio.BaseEventLoop):
    """`new_job_loop` combines it with the system's kind of loop."""

    def __init__(self) -> None:
        super().__init__()
        self._programs: dict[Run, list[asyncio.SubprocessTransport]] = {}
        self._finished = self.create_future()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self):
            asyncio.set_event_loop(self)
            while not self._finished.done():
                try:
                    self.run_until_complete(self._finished)
                except (SystemExit, KeyboardInterrupt):
                    continue  # raised in a task that a job started, which gets it on awaiting

    def finish(self) -> None:
        self.call_soon_threadsafe(self._finished.set_result, None)

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        return self._track(await super().subprocess_exec(*args, **kwargs))

    async def subprocess_shell(self, *args: Any, **kwargs: Any) -> Any:
        return self._track(await super().subprocess_shell(*args, **kwargs))

    def _track(self, started: tuple[asyncio.SubprocessTransport, Any]) -> Any:
        if run := CURRENT.get(None):
            alive = [p for p in self._programs.get(run, ()) if p.get_returncode() is None]
            self._programs[run] = [*alive, started[0]]
        return started

    def end_programs(self, run: Run, kill: bool) -> None:
        """Forget an ended run's programs. Cancelling a task leaves its programs running."""
        for program in self._programs.pop(run, ()):
            if kill and program.get_returncode() is None:
                kill_tree(program.get_pid())

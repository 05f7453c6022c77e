"""The event loop of a child's async jobs, which knows the programs that each job started."""

import asyncio
import threading
from typing import Any, Self

from tarry._jobs.api.run import CURRENT, Run
from tarry._worker.platform.posix import kill_tree


class JobLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._programs: dict[Run, list[asyncio.SubprocessTransport]] = {}
        self._finished = self.create_future()

    @classmethod
    def started(cls) -> Self:
        loop = cls()
        threading.Thread(target=loop._serve, name="tarry async jobs", daemon=True).start()
        return loop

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

"""A child that is a process: starting it, talking to it, and ending it."""

import contextlib
import logging
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tarry._core.monotonic import MonotonicClock
from tarry._worker import protocol
from tarry._worker.platform import system
from tarry._worker.platform.interface import ChildTree
from tarry._worker.platform.permits import PermitIssuer
from tarry._worker.protocol import Command, Event, Start
from tarry._worker.supervisor.children import TO_EXIT, Child, OnEvent, OnExit, Role

if TYPE_CHECKING:
    import psutil

log = logging.getLogger("tarry")

_READ_EVERY = 0.004  # while jobs wait in an isolated child, its events are read in batches


class Launcher:
    """Starts the children of one worker. `arguments` are for Python."""

    def __init__(self, arguments: Sequence[str], clock: MonotonicClock) -> None:
        self.starter, self.clock = system.starter(arguments), clock
        self.error: str | None = None  # why the latest start failed, if it did

    def start(self, role: Role, slots: int) -> ChildTree:
        process = self.starter.start_child(slots, role is Role.ISOLATED)
        self.error = None
        return process


class ChildProcess(Child):
    """The process is started on another thread, because that may wait for the fork server."""

    def __init__(
        self, launcher: Launcher, role: Role, slots: int, on_event: OnEvent, on_exit: OnExit
    ) -> None:
        super().__init__(role, slots, launcher.clock)
        self._launcher, self._on_event, self._on_exit = launcher, on_event, on_exit
        self._stopped_at: float | None = None
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._process: ChildTree | None = None
        self._permits: PermitIssuer | None = None
        self._measured: psutil.Process | None = None
        threading.Thread(target=self._run, name="tarry events", daemon=True).start()

    def _run(self) -> None:
        how = "was stopped"
        try:
            if process := self._start():
                how = system.describe_exit(self._serve(process))
        finally:
            self._on_exit(self, how)
            if self._permits:  # last, because the pool uses them until it knows of the exit
                self._permits.close()

    def _start(self) -> ChildTree | None:
        """Keep trying, because the host may lack memory or processes only for a moment."""
        while self.killed_at is None and self._process is None:
            try:
                self._process = self._launcher.start(self.role, self.slots)
                self._permits = self._process.permits
            except OSError as error:
                if self.killed_at is None:
                    log.warning("Could not start a child process: %s", error)
                    self._launcher.error = f"cannot start a child process: {error}"
                    self._clock.sleep(0.5)
        if self.killed_at is not None:  # perhaps while there was no process to kill
            self.kill()
        return self._process

    def _serve(self, process: ChildTree) -> int:
        """Pass on its events until it ends, and return its exit status."""
        writer = threading.Thread(
            target=self._write, args=[process], name="tarry commands", daemon=True
        )
        try:
            writer.start()
            self._read(process)
        finally:
            status = process.close()
            self._commands.put(None)
            if writer.is_alive():
                writer.join()
            process.close_stream()
        return status

    def _read(self, process: ChildTree) -> None:
        for events in protocol.receive_batches(process.stream, Event):
            for event in protocol.merge(events):
                self._on_event(self, event)
            if process.permits and (waiting := len(self.jobs) - 1) > 0:
                self._clock.sleep(min(waiting * self.job_seconds, _READ_EVERY))

    def send(self, command: Command) -> None:
        if self._permits and isinstance(command, Start):
            self._permits.issue(len(command.jobs))
        self._commands.put(command)

    def revoke(self) -> int:
        return self._permits.revoke() if self._permits else 0

    def _write(self, process: ChildTree) -> None:
        with contextlib.suppress(OSError):
            while command := self._commands.get():
                protocol.send(process.stream, command)
            process.end_sending()

    def kill(self) -> None:
        self.retiring, self.killed_at = True, self.killed_at or self._clock.now()
        if self._process:
            self._process.kill()

    def stop(self) -> None:
        if self._stopped_at is None:
            self.retiring, self._stopped_at = True, self._clock.now()
            self._commands.put(None)
        elif self._clock.now() - self._stopped_at > TO_EXIT:
            self.kill()

    def check(self) -> None:
        # A process that a job forked keeps the stream open after the child has died.
        if self._process and self._process.poll() is not None:
            self._process.end_receiving()

    def memory(self) -> int:
        import psutil

        try:
            if self._process and not self._measured:
                self._measured = psutil.Process(self._process.pid)
            return self._measured.memory_info().rss if self._measured else 0
        except psutil.Error:
            return 0
